import pytest

from agentic_rl.report.labels import labels

LONG = "qwen3-32b_grpo_dapo-math-17k_context-32k"


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["runs/a_1", "runs/a_2"], ["runs/a_1", "runs/a_2"]),
        ([f"a_{LONG}_lr1e-6", f"b_{LONG}_lr1e-5"], ["a…lr1e-6", "b…lr1e-5"]),
        ([LONG, f"{LONG}_again"], ["qwen3-32b_grpo_…-17k_context-32k", "…again"]),
        ([f"{'x' * 30}{n}{'x' * 30}" for n in "ab"], [f"{n}: {'x' * 15}…{'x' * 16}" for n in "12"]),
    ],
)
def test_long_names_keep_what_tells_them_apart(names, expected):
    assert labels(names) == expected
