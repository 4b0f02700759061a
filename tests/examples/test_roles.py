import asyncio

import pytest

from agentic_rl.agent_runners import load_agent
from agentic_rl.testing import ScriptedModel
from tests.support.jobs import REPOSITORY, read_lines

EXAMPLES = REPOSITORY / "examples"


def rewards(agent, task, *replies):
    episode = asyncio.run(ScriptedModel(replies).run(load_agent(f"{EXAMPLES}/{agent}"), task))
    return episode.role_rewards


def test_the_last_stone_wins():
    game = "self_play/agent.py:play"
    assert rewards(game, {"stones": 5}, "1", "2", "2") == {"first": 1, "second": -1}
    assert rewards(game, {"stones": 5}, "2", "3") == {"first": -1, "second": 1}


@pytest.mark.parametrize(
    ("replies", "solver", "checker"),
    [(("5", '"yes"'), 1, 1), (("6", '"yes"'), 0, 0), (("6", '"no"'), 0, 1)],
)
def test_the_checker_is_paid_for_a_true_verdict(replies, solver, checker):
    task = {"question": "What is 2 plus 3?", "answer": "5"}
    found = rewards("checker/agent.py:solve", task, *replies)
    assert found == {"solver": solver, "checker": checker}


@pytest.mark.slow
@pytest.mark.parametrize("config", ["self_play/cpu", "checker/two_models"])
def test_each_trains_from_end_to_end(config, cli, tiny, tmp_path):
    small = f"model.path={tiny()} run.dir={tmp_path} run.steps=1 data.max_eval_tasks=4"
    small += " cluster.device=cpu rollout.tasks_per_step=2 rollout.group_size=2"
    small += " algorithm.entropy_coef=0.01 rollout.max_new_tokens=6"
    small += f" roles.models.checker.path={tiny(seed=1)}" * ("two" in config)
    cli("--config-path", EXAMPLES / f"{config}.yaml", *small.split())
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (row["episodes/failed"], row["eval/failed"]) == (0, 0)
    assert max(value for key, value in row.items() if key.endswith("logprob_gap/max")) < 1e-3
