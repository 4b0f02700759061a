import asyncio
import json
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from agentic_rl.rewards import GraderError, grade_math, maths
from agentic_rl.runtime.service_calls import ServiceCalls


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


# A response, the references that it matches, and some that it does not.
PERCENTAGES = [
    (r"\boxed{50\%}", ["50", 50, "0.5", r"50\%", "50%", r"\frac12"], ["5", r"0.5\%", "5000"]),
    (r"$40$ of them, so \boxed{50\%}", ["50"], ["40"]),
    (r"\boxed{12.5\%}", ["12.5", 0.125, r"12.50\%"], ["12", r"0.125\%"]),
    (r"\boxed{12.5}", [r"12.5\%"], [r"125\%"]),
    (r"\boxed{0.125}", [r"12.5\%"], [r"1.25\%"]),
    (r"\boxed{33\frac{1}{3}\%}", [r"\frac{100}{3}", r"\frac13"], ["33"]),
    (r"\boxed{\frac{25}{2}\%}", ["12.5", "0.125"], ["25"]),
    (r"\boxed{-7.5\,\%}", ["-7.5", "-0.075"], ["7.5"]),
    (r"\boxed{50 \text{ percent}}", ["50", "0.5"], ["5"]),
    (r"\boxed{10\%, 20\%}", ["10, 20", "0.1, 0.2"], ["20"]),
    (r"It rose by $12.5\%$.", ["12.5", "0.125"], ["12"]),
    ("It rose by 12.5%.", ["12.5", "0.125"], ["12"]),
]
EXPONENTS = [
    (r"\boxed{0.00001}", ["1e-05", "1E-5", "$1e-5$", "#### 1.0e-5", "10^{-5}"], ["1e-06", "1e5"]),
    (r"\boxed{e-5}", ["e - 5"], ["1e-05", "1e-5", 1e-5]),
    (r"\boxed{2.5e+3}", [2500, "2.5e3"], ["2.5", "3"]),
    (r"\boxed{2e-1}", ["0.2", "-1 + 2e"], ["2"]),
    (r"\boxed{3e^{2}}", ["3e^2"], ["300"]),
    (r"\boxed{10^-5}", [1e-5], [1e5]),
    (r"\boxed{6.02 \times 10^{23}}", [6.02e23, "6.02e23"], [6.03e23]),
    ("The answer is 1e-5.", [1e-5], ["1", "-5"]),
    ("The answer is 3 x 10^8 m/s.", [3e8], ["3"]),
    ("It is \u22121.5 \u00d7 10\u207b\u2079.", [-1.5e-9], [1.5e-9, -1.5]),
]
SMALL_NUMBERS = [
    (r"\boxed{0.0000004}", [4e-7, r"4 \times 10^{-7}"], ["0.0000001", 0, -4e-7]),
    (r"\boxed{0}", [0, "0.0", r"\sin\pi"], [1e-9, "10^{-30}"]),
    (r"\boxed{2 \times 10^{-200}}", [2e-200], [r"3 \times 10^{-200}"]),
    (r"\boxed{h = 6.626 \times 10^{-34}}", [6.626e-34, "h = 6.626e-34"], ["h = 6.627e-34"]),
    (r"\boxed{(1, 0.0000002)}", ["(1, 2e-07)"], ["(1, 3e-07)"]),
    (r"\boxed{0.333333}", [r"\frac13"], ["0.33333"]),
    (r"\boxed{0.000000333333}", [r"\frac{1}{3000000}"], [r"\frac{1}{3100000}"]),
    (r"\boxed{10^{20} + 1}", [10**20 + 1], [10**20]),
]
BOXES = [
    (r"The final answer is $5$. I hope it is right. No: \boxed{7}", ["7"], ["5"]),
    (r"\boxed{5}. No, wait, \boxed{7}", ["7"], ["5"]),
    (r"$\boxed{7}$, which is 2 more than the answer 5.", ["7"], ["5", "2"]),
    (r"\boxed{7}, in \boxed{} as you asked", ["7"], []),
    (r"Half is \boxed{5}. So the final answer is $10$.", ["10"], ["5"]),
    ("The final answer is 5. I hope. No, the final answer is 7.", ["7"], ["5"]),
    (r"\boxed{1, 2}", [r"\boxed{1} cat and \boxed{2} dogs"], [r"\boxed{3} cats and \boxed{2}"]),
    (r"\boxed{7} and \boxed{7}", ["7"], []),
    (r"\boxed{5} or \boxed{7}", ["5, 7"], ["5", "7"]),
    (r"$x = \boxed{5}$, and $x = \boxed{7}$", ["7, 5"], ["5", "7"]),
    (r"One root is \boxed{5} and the other is \boxed{7}", ["5, 7"], ["5"]),
    (r"The answer is 5, or rather \boxed{?!}", [], ["5"]),
    (r"\boxed{5}. No, it is \boxed{7", [], ["5", "7"]),
    (r"\boxed{\{1, 2\}}", [r"First \boxed{3}. Then we mend it: $\boxed{\{2, 1\}}$."], ["2"]),
]
THOUGHTS = [
    (r"<think>Maybe \boxed{7}. No, that adds them.</think>The answer is 12.", ["12"], ["7"]),
    (r"<think>The final answer is $12$. I hope.</think>It is \boxed{7}.", ["7"], ["12"]),
    (r"The prompt opened this. \boxed{7}?</think>12", ["12"], ["7"]),
    ("<think>It could be 12.</think>I cannot tell.", [], ["12"]),
    ("<think>Let me try 10, then 11, then 12", [], ["12"]),
    (r"<think>Hm.</think>Wait.<think>\boxed{12}", [], ["12"]),
]
ODD_ANSWERS = [
    (r"\boxed{12:00}", ["12:00"], ["1:00", "12"]),
    (r"\boxed{7}", [], ["12:00"]),
    (r"\boxed{2\gamma}", [r"\gamma + \gamma"], [r"\gamma"]),
    (r"\boxed{\Gamma(5)}", ["24"], ["5"]),
    (r"\boxed{12\,000}", ["12000", "12,000"], ["0", "12"]),
    ("9" * 5000, [], ["7"]),
]


@pytest.mark.parametrize(
    ("response", "right", "wrong"),
    [*PERCENTAGES, *EXPONENTS, *SMALL_NUMBERS, *BOXES, *THOUGHTS, *ODD_ANSWERS],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_a_response_matches(response, right, wrong):
    assert [answer for answer in right + wrong if grade(response, answer)] == right


@pytest.fixture
def one_worker(monkeypatch):
    with ThreadPoolExecutor(1) as thread:
        monkeypatch.setattr(maths, "_threads", thread)
        assert grade("7", "7") == 1.0
        yield thread.submit(lambda: maths._own.worker._process.pid).result()


def test_a_fork_neither_waits_for_a_worker_nor_ends_it(one_worker):
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join(30)
    status = child.exitcode
    child.kill()

    assert status == 0
    assert grade("7", "7") == 1.0
    assert maths._threads.submit(lambda: maths._own.worker._process.pid).result() == one_worker


def test_a_response_is_not_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for response in (code, f"\\boxed{{{code}}}", f"The answer is ${code}$"):
        assert grade(response, "7") == 0.0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("response", [r"\boxed{9^{9^{9^{9}}}}", r"\boxed{5!!!}"])
def test_an_answer_that_cannot_be_computed_is_wrong_and_the_next_is_graded(response):
    assert grade(response, "7", timeout_s=0.5) == 0.0
    assert grade("7", "7") == 1.0


@pytest.mark.slow
def test_a_worker_that_gets_no_processor_gives_no_wrong_score(one_worker, monkeypatch):
    async def grade_after_a_pause():
        os.kill(one_worker, signal.SIGSTOP)
        asyncio.get_running_loop().call_later(1, os.kill, one_worker, signal.SIGCONT)
        return await grade_math("7", "7", timeout_s=0.5)

    assert asyncio.run(grade_after_a_pause()) == 1.0
    monkeypatch.setattr(maths, "_STALL_S", 0.1)
    os.kill(one_worker, signal.SIGSTOP)
    with (calls := ServiceCalls()).as_current(), pytest.raises(GraderError, match="gave no answer"):
        grade("7", "7", timeout_s=0.1)
    assert isinstance(calls.outage, GraderError)
    assert calls.excused_s > 0


@pytest.mark.slow
@pytest.mark.parametrize(("deaths", "score"), [(1, 1.0), (2, 0.0)])
def test_only_a_response_that_kills_two_workers_is_wrong(one_worker, monkeypatch, deaths, score):
    receive, left = maths._Worker._receive, [None] * deaths

    def dying(worker, timeout_s):
        if left and timeout_s > maths._STALL_S:  # a question, not its start
            left.pop()
            worker._process.kill()
        return receive(worker, timeout_s)

    monkeypatch.setattr(maths._Worker, "_receive", dying)
    assert grade("1 + " * 50 + "\\boxed{\\frac{14}{2}}", "7") == score


@pytest.mark.slow
@pytest.mark.parametrize(
    "response",
    [
        None,
        "\\boxed{" + "9" * 5000 + "}",
        "\\boxed{" + "(" * 3000 + "}",
        "\\boxed{" * 2000,
        "\ud800\0",
    ],
    ids=["none", "long", "deep", "boxes", "not text"],
)
def test_an_unreadable_answer_is_wrong(response):
    assert grade(response, "7", timeout_s=1) == 0.0


def test_an_unusable_reference_is_an_error():
    for blank in ("", "Add them.\n####", float("nan")):
        with pytest.raises(GraderError, match="holds no maths"):
            grade("7", blank)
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
    assert agreed == len(cases) > 0
