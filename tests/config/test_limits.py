import pytest

from agentic_rl.core.errors import UserError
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
