import asyncio
import json

import pytest

from agentic_rl.rewards import GraderError, grade_math


def grade(*args, **options):
    return asyncio.run(grade_math(*args, **options))


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        ("3 + 4 = 7, so the answer is 7.", "7", 1.0),
        ("It is 7. No, wait: \\boxed{8}", "7", 0.0),
        ("\\boxed{0.5}", "\\frac{1}{2}", 1.0),
        ("\\boxed{\\sqrt{8}}", "$2\\sqrt{2}$", 1.0),
        ("She earns $1,250.", "5 * 250 = <<5*250=1250>>1250\n#### 1,250", 1.0),
        ("The answer is 18", 18, 1.0),
        ("\\boxed{0.00001}", 1e-5, 1.0),
        ("I do not know.", "7", 0.0),
        ("", "7", 0.0),
        ("\\boxed{\\frac{", "7", 0.0),
    ],
)
def test_scores(response, answer, score):
    assert grade(response, answer) == score


def test_a_response_is_not_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for response in (code, f"\\boxed{{{code}}}", f"The answer is ${code}$"):
        assert grade(response, "7") == 0.0
    assert not list(tmp_path.iterdir())


def test_a_hang_is_an_error_and_the_next_answer_is_graded():
    with pytest.raises(GraderError, match=r"no answer within 0\.5 s"):
        grade("\\boxed{9^{9^{9^{9}}}}", "7", timeout_s=0.5)
    assert grade("7", "7") == 1.0


def test_an_unusable_reference_is_an_error():
    with pytest.raises(GraderError, match="holds no maths"):
        grade("7", "")
    with pytest.raises(TypeError, match="answer must be"):
        grade("7", None)


@pytest.mark.slow
def test_agrees_with_the_labels_of_gsm8k(gsm8k):
    rows = list(map(json.loads, (gsm8k / "model_solutions.jsonl").read_text().splitlines()))

    cases = [
        (attempt, row["ground_truth"].rpartition("A:")[2])
        for row in rows
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]

    async def agrees(attempt, answer):
        return await grade_math(attempt["solution"], answer) == attempt["is_correct"]

    async def grade_all():
        return await asyncio.gather(*(agrees(*case) for case in cases))

    agreed = sum(asyncio.run(grade_all()))
    print(f"{agreed} of {len(cases)} agree")
    assert agreed >= 0.99 * len(cases) > 0
