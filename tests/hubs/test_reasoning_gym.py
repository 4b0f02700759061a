import asyncio

import psutil
import pytest

from agentic_rl.errors import UserError
from agentic_rl.hubs.registry import opened
from tests.support.hubs import both_sets, episode, hub, play

pytestmark = pytest.mark.slow
FEW = {"min_terms": 2, "max_terms": 2, "min_digits": 1, "max_digits": 1}  # 200 questions


@pytest.fixture(autouse=True)
def _library(needs_hub):
    needs_hub("reasoning_gym")


def questions(tasks):
    return [task["question"] for task in tasks]


def test_held_out_questions_are_never_trained_and_more_tasks_only_add_to_the_end():
    config = hub("reasoning_gym", "chain_sum", options=FEW, train_tasks=300, eval_tasks=50)
    train, held_out = both_sets(config)
    assert (len(train), len(set(questions(held_out)))) == (300, 50)
    assert not set(questions(train)) & set(questions(held_out))
    longer, same = both_sets(config.model_copy(update={"train_tasks": 400}))
    assert (longer[:300], same) == (train, held_out)
    _, other = both_sets(config.model_copy(update={"seed": 1}))
    assert len(set(questions(other)) & set(questions(held_out))) < 30


def test_only_the_answer_is_graded_and_each_set_by_its_own_options():
    config = hub("reasoning_gym", "chain_sum", eval_options={"min_terms": 7, "max_terms": 7})
    [task, *_], [hard, *_] = both_sets(config)
    assert len(hard["question"].split(":")[1].split()) == 14
    right = task["answer"]
    replies = [
        f"So <answer>0.5</answer>, or rather <answer>{right}</answer>",
        right,
        f"<think><answer>{right}</answer></think>I do not know",
        f"<think><answer>{right}</answer>",
    ]
    episodes = play(
        config, *((task, r) for r in replies), (hard, hard["answer"]), (task | {"index": 99}, right)
    )
    assert [e.reward for e in episodes] == [1, 1, 0, 0, 1, None]
    assert "<answer>" in episodes[0].messages[0]["content"]
    assert "another question" in episodes[-1].failure.detail


def test_a_data_set_goes_on_past_its_usual_size():
    assert len(both_sets(hub("reasoning_gym", "list_functions", train_tasks=600))[0]) == 600


def test_an_answer_that_a_grader_evaluates_does_no_harm(tmp_path):
    config = hub("reasoning_gym", "composite", options={"datasets": [{"name": "spiral_matrix"}]})
    task, file = both_sets(config)[0][0], tmp_path / "file"

    async def run():
        async with opened(config) as environments:
            peeking = "entry['answer'].split()"
            opening = f"open('{file}', 'w')"
            hidden = f"# coding: utf-7\n0 +ACM-0 if 0 else {opening}"  # there, +ACM- is a "#"
            for code in (opening, hidden, "__import__('os')._exit(0)", peeking, "'a' * 10**11"):
                assert (await episode(environments, task, code)).reward == 0
            assert not file.exists()
            as_list = str([int(number) for number in task["answer"].split()])
            assert (await episode(environments, task, as_list)).reward > 0
            assert (await episode(environments, task, task["answer"])).reward == 1

            environments.train.config = config.model_copy(update={"timeout_s": 3})
            hung = await episode(environments, task, "9**9**9**9")
            assert "hub.timeout_s" in hung.failure.detail
            copies = psutil.Process(environments.train.program._process.pid).children()
            assert not psutil.wait_procs(copies, timeout=60)[1]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("env", "keys", "message"),
    [
        ("chainsum", {}, "the nearest: chain_sum"),
        ("chain_sum", {"options": {"terms": 2}}, "cannot have terms; it takes min_terms"),
        ("chain_sum", {"options": FEW, "eval_tasks": 201}, r"gave only \d+ distinct"),
    ],
)
def test_a_bad_config_is_explained(env, keys, message):
    with pytest.raises(UserError, match=message):
        both_sets(hub("reasoning_gym", env, **keys))


@pytest.mark.parametrize("name", ["countdown", "intermediate_integration"])
def test_sympy_evaluates_maths_and_no_code(name, tmp_path):
    config, file = hub("reasoning_gym", name, train_tasks=3, eval_tasks=1), tmp_path / "file"
    code = f"open('{file}', 'w')"
    tasks = both_sets(config)[0]

    async def run():
        async with opened(config) as environments:
            for task in tasks:
                assert (await episode(environments, task, task["answer"])).reward == 1
            for answer in (code, f"S({code!r})", f"sin({code!r})"):
                assert (await episode(environments, tasks[0], answer)).reward == 0

    asyncio.run(run())
    assert not file.exists()
