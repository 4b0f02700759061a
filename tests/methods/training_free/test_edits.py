import pytest

from agentic_rl.methods.training_free.edits import MalformedReplyError, applied, parse_edits

LESSONS = {"G0": "zero", "G1": "one", "G2": "two", "G3": "three"}


def edited(lines, before="Hm."):
    edits = parse_edits(f"{before}\n```\n<edits>\n{lines}\n</edits>\n```", LESSONS, 4, 5)
    return applied(edits, LESSONS)


@pytest.mark.parametrize(
    ("lines", "texts"),
    [
        ("None.", "zero one two three"),
        ("- ADD: \\frac:\nadd: one", "zero one two three \\frac:"),
        ("MODIFY [G1]: uno\nMODIFY G9: nine", "zero uno two three nine"),
        ("MERGE G0, G2: even\nDELETE G3: unused", "one even"),
        ("**MODIFY `g1`:** uno", "zero uno two three"),
        ("DELETE G1\nMODIFY G1: uno", "zero two three"),
    ],
)
def test_each_kind(lines, texts):
    assert edited(lines) == {f"G{n}": text for n, text in enumerate(texts.split())}


def test_a_quoted_block_is_no_edit():
    assert edited("", before="It wrote <edits>DELETE G0</edits>") == LESSONS
    with pytest.raises(MalformedReplyError):
        parse_edits("It wrote <edits>DELETE G0</edits>, oddly", LESSONS, 4, 5)


@pytest.mark.parametrize(
    "lines",
    [
        "ADD:",
        "ADD: None.",
        "MODIFY 1: a",
        "ADD: a b c d e f",
        "ADD: " + "字" * 81,
        "MERGE G1 G1: a",
        "DELETE G9",
        "ADD: a\nb",
        "ADD: a\n" * 5,
    ],
)
def test_what_is_refused(lines):
    with pytest.raises(MalformedReplyError):
        edited(lines)
