import asyncio
import json

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from agentic_rl.app.reward_model import reward_model_settings
from agentic_rl.core.episode import Failure
from agentic_rl.errors import UserError
from agentic_rl.reward_model.generative import GenerativeModel
from agentic_rl.reward_model.loading import open_reward_model
from agentic_rl.reward_model.model import Case
from agentic_rl.testing import ScriptedModel
from tests.support.jobs import make_config, read_lines, run, write_small_job
from tests.support.local import CPU
from tests.support.tiny import make_tokenizer

# The reward is the reward model's alone.
AGENT = """
import os

async def setup(log):
    with open(log, "a") as file:
        print("up", os.getpid(), file=file, flush=True)
        yield
        print("down", os.getpid(), file=file)

async def solve(task, chat):
    await chat.complete([{"role": "user", "content": task["question"]}])
"""


def save_scorer(folder, base, **changes):
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(base, **{"num_labels": 1} | changes)
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def one_at_a_time(folder, conversations):
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(folder), make_tokenizer()
    encoded = (tokenizer.apply_chat_template(c, return_tensors="pt") for c in conversations)
    return [model(**inputs).logits.item() for inputs in encoded]


def settings(folder, **keys):
    config = make_config(
        reward_model={"path": str(folder), **keys}, rollout={"backend": "embedded"}
    )
    return reward_model_settings(config, CPU, 512, sleeps=False)


def said(text):
    return [{"role": "user", "content": "hello"}, {"role": "assistant", "content": text}]


@pytest.mark.parametrize("pad_token_id", [None, 0])
def test_a_batch_gets_the_scores_of_its_conversations_alone(tiny, tmp_path, pad_token_id):
    folder = save_scorer(tmp_path, tiny("qwen2"), pad_token_id=pad_token_id)
    conversations = [said("the answer" * count) for count in (3, 1, 9, 1)]

    async def score():
        model = await open_reward_model(settings(folder))
        return await model.score([*map(Case, conversations), Case(said("7" * 3000))])

    *scores, too_long = asyncio.run(score())
    assert scores == pytest.approx(one_at_a_time(folder, conversations), abs=1e-5)
    assert len(set(scores)) == 3
    assert "the reward model reads 2048" in too_long.detail


def test_a_generative_model_is_asked_once_more_and_then_fails_the_episode(tiny):
    def reply(prompt):
        is_second = sum(earlier == prompt for earlier in engine.prompts) > 1
        return "Score: 8" if "good" in prompt or ("late" in prompt and is_second) else "Hm."

    engine = ScriptedModel(reply, make_tokenizer())
    engine.sleep = engine.wake = engine.close = None
    model = GenerativeModel(settings(tiny(), rubric="Be fair."), engine)
    cases = [Case(said(text), "42") for text in ("good", "late", "bad", "good")]
    good, late, bad, again = asyncio.run(model.score(cases))
    assert (good, late, again, type(bad)) == (0.8, 0.8, 0.8, Failure)
    assert len(engine.prompts) == 5
    assert json.dumps({"conversation": said("good"), "reference answer": "42"}) in engine.prompts[0]


def test_a_model_of_the_wrong_kind_is_refused(tiny, tmp_path):
    with pytest.raises(UserError, match=r"needs a reward_model\.rubric"):
        settings(tiny())
    with pytest.raises(UserError, match="reads no rubric"):
        settings(save_scorer(tmp_path, tiny()), rubric="Be fair.")
    with pytest.raises(UserError, match="gives 2 numbers"):
        settings(save_scorer(tmp_path, tiny(), num_labels=2))


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [0, 1])
def test_a_run_trains_on_its_scores_on_shared_or_own_devices(tiny, tmp_path, replicas):
    folder, log = save_scorer(tmp_path / "scorer", tiny("qwen2")), tmp_path / "log"
    keys = {"path": "scorer", "weight": 2, "replicas": replicas}
    job = write_small_job(tmp_path, tiny(), AGENT, reward_model=keys)
    run(job, "agent.setup=" + f"{tmp_path}/agent.py:setup", f"agent.options.log={log}")
    for name in ("episodes/step_000002.jsonl", "eval/step_000002.jsonl"):
        episodes = read_lines(tmp_path / "run" / name)
        expected = [2 * score for score in one_at_a_time(folder, [e["messages"] for e in episodes])]
        assert [e["reward"] for e in episodes] == pytest.approx(expected, abs=1e-5)
    assert read_lines(tmp_path / "run/metrics.jsonl")[-1]["policy/grad_norm"] > 0
    up, worker, down, same = log.read_text().split()
    assert (up, down, worker) == ("up", "down", same)
