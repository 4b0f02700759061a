import json

import pytest

from agentic_rl.config.compose import compose
from agentic_rl.errors import UserError
from tests.support.jobs import load_config, write_job

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * 2**20 + "\n", "too large"),
        ("a: " + "[" * 5000 + "]" * 5000, "line 1: a config may have 32 levels"),
        (ALIASES, r"line 1\d: .* 10,000 values"),
        ("a: &a [*a]", "10,000 values"),
    ],
    ids=["size", "depth", "aliases", "cycle"],
)
def test_a_config_beyond_the_limits_is_refused(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "params.yaml", [])


def levels(first, each, count=10):
    """Keys that each refer to the one before, which is KEY in `each`."""
    later = (f"a{n + 1}: {each.replace('KEY', f'a{n}')}\n" for n in range(count))
    return f"a0: {first}\n{''.join(later)}"


REPEATS = {
    "lists": levels("[1]", str(["${KEY}"] * 9)),
    "strings": levels("x" * 1000, "${KEY}" * 9),
    "empty strings": levels("''", "${KEY}" * 9),
    "resolvers": levels("''", "${oc.select:KEY,0}" * 9),
    "one wide string": f"a: {'x' * 12_800}\nb: {'${a}' * 101}",
    "a long reference": "a: ${oc.select:b,[" + "x," * 20_000 + "1]}",
    "an alias of a long text": f"a: &a {'x' * 12_800}\nb: [{'*a, ' * 101}]",
    "aliases in a string": f"a: {json.dumps(ALIASES)}\nb: ${{oc.create:${{a}}}}",
    "depth": levels("1", "['${KEY}']", 32),
    "a cycle": "a: ['${b}']\nb: ['${a}']",
    "defaults": "defaults: [level9, _self_]",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", REPEATS)
def test_what_repeats_beyond_the_limits_is_refused(tmp_path, kind):
    for n in range(10):
        uses = ", ".join(f"level{n - 1}@part{k}" for k in range(9 if n else 0))
        (tmp_path / f"level{n}.yaml").write_text(f"defaults: [{uses}]\nx: {list(range(50))}")
    (tmp_path / "params.yaml").write_text(REPEATS[kind])
    with pytest.raises(UserError, match=r"params\.yaml.* 32 levels and 10,000 values"):
        compose(tmp_path / "params.yaml", [])


def test_references_from_the_command_line_count_too(tmp_path):
    overrides = [f"a{n + 1}={f'${{a{n}}}' * 9}" for n in range(10)]
    with pytest.raises(UserError, match="with its references spelled out"):
        compose(tmp_path / "config", overrides, "a0: " + "x" * 10_000)


def test_references_within_the_limits_are_resolved(tmp_path):
    text = levels("[1]", str(["${KEY}"] * 3), 4) + f"text: {'x' * 12_800}\nwide: {'${text}' * 50}"
    tree = compose(tmp_path / "config", [], text)
    assert tree["a4"] == [[[[[1]] * 3] * 3] * 3] * 3
    assert tree["wide"] == "x" * 12_800 * 50


def test_a_config_with_gbk_comments(tiny, tmp_path):
    file = write_job(tmp_path, tiny())
    clean = load_config(file, [])
    file.write_bytes(("# 训练配置\n" + file.read_text()).encode("gbk"))
    assert load_config(file, []) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defaults: base", "defaults should be a list"),
        ("defaults: [params]", "includes itself"),
        ("run:\n  steps: 010", "line 2: YAML reads 010 as 8"),
        ("run: {dir: 2026_01}", "reads 2026_01 as 202601"),
        ("run: {dir: $SCRATCH/a}", r"run\.dir: .*write \$\{oc\.env:SCRATCH\}"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, text, message):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(tmp_path / "params.yaml", [])
