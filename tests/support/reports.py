"""Run directories made through the loop's own records, and the data inside a report."""

import gzip
import json
import re
from base64 import b64decode
from dataclasses import replace
from functools import cache

import numpy as np
import yaml

from agentic_rl.core.advantages import Advantages
from agentic_rl.core.episode import Group
from agentic_rl.loop.metrics import evaluation_metrics, rollout_metrics
from agentic_rl.loop.records import Records
from tests.support.episodes import episode, turn
from tests.support.tiny import make_tokenizer

tokenizer = cache(make_tokenizer)


def said(prompt, reply, parent=None, finish="stop", **message):
    context, sampled = map(tokenizer().encode, (prompt, reply))
    made = turn(context, sampled, parent, logprobs=[-0.5] * len(sampled), finish=finish)
    return replace(made, message={"role": "assistant", "content": reply, **message})


def answer(question, reply, reward, group=0, finish="stop"):
    only = said(question, reply, finish=finish)
    messages = [{"role": "user", "content": question}, only.message]
    made = episode(only, reward=reward, messages=messages, reward_parts={"correct": reward})
    return replace(made, task={"question": question}, group=group)


def start_run(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.yaml").write_text(yaml.safe_dump({"versions": {"run_format": 1}, **config}))
    tokenizer().backend_tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def add_step(folder, step, episodes=(), held_out=(), trained=None, metrics=None):
    """`trained` has a value for each token, by episode and turn."""
    records, metrics = Records(folder), metrics or {}
    if episodes:
        records.add_episodes(step, episodes)
        metrics = rollout_metrics([Group(episodes)]) | metrics
    if held_out:
        records.add_episodes(step, held_out, evaluation=True)
        metrics = evaluation_metrics([Group(held_out)]) | metrics
    if trained:
        tokens = [(*place, value) for place, values in trained.items() for value in values]
        records.add_advantages(step, Advantages.of_tokens(*np.array(tokens).T))
    records.add_metrics(step, metrics)


def runs_in(report):
    packed = re.search(r'type="application/gzip">([^<]*)<', report.read_text("utf-8"))[1]
    return json.loads(gzip.decompress(b64decode(packed)))["runs"]
