import pytest

from agentic_rl.rewards import grade_exact, grade_f1, grade_format


@pytest.mark.parametrize(
    ("response", "answers", "exact", "f1"),
    [
        (" The  Eiffel Tower!", "eiffel tower", 1, 1),
        ("tower of London", ["Big Ben", "London bridge"], 0, 0.4),
        ("北京。", "北京市", 0, 0.8),
        ("A.", "A", 1, 1),
        ("the", "A", 0, 0),
        ("", "A", 0, 0),
        ("-5 3.5 1/2", "5 35 12", 0, 0),
        (".5 1e-5 10^3", "5 1e5 103", 0, 0),
        ("<think>Rome?</think>\n\nParis", "Paris", 1, 1),
        ("<think>Paris", "Paris", 0, 0),
        ("[THINK]Rome?[/THINK]Paris", "Paris", 1, 1),
        ("[THINK]It is Paris", "Paris", 0, 0),
        (
            "<|channel|>analysis<|message|>Rome?<|end|><|channel|>final<|message|>Paris",
            "Paris",
            1,
            1,
        ),
        ("<|channel|>analysis<|message|>It is Paris", "Paris", 0, 0),
        ("1,000.", "1000", 1, 1),
    ],
)
def test_by_hand(response, answers, exact, f1):
    assert grade_exact(response, answers) == exact
    assert grade_f1(response, answers) == pytest.approx(f1)


@pytest.mark.parametrize("answers", ["", [], [" "]])
def test_no_reference_is_an_error(answers):
    with pytest.raises(ValueError, match="no reference"):
        grade_exact("", answers)


def test_format():
    assert grade_format(" <a>1\n2</a>\n", "<a>.*</a>") == 1
    assert grade_format("<a>1</a> more", "<a>.*</a>") == 0


def test_no_answer_is_a_wrong_answer():
    assert [grade(None, "a*") for grade in (grade_exact, grade_f1, grade_format)] == [0, 0, 0]
