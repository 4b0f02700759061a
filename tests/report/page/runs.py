"""Made-up runs that several tests look at."""

import math
from dataclasses import replace

from agentic_rl.core.episode import Failure
from agentic_rl.core.tool_call import ToolCall
from tests.support.episodes import episode, failed, turn
from tests.support.reports import add_step, answer, said, start_run

MARKUP = '</script><img src=x onerror="document.title=1"><b>中文 😀 $data &amp;'
MARKED_NAME = "<i>b"
CALL = ToolCall("1", "search", {"query": MARKUP})
TIMES = {"time/rollout": 3.0, "time/train": 1.0, "time/step": 4.0}


def with_a_tool():
    turns = [said("q", "x", tool_calls=[CALL.as_json()]), said("found", "y", 0), said("anew", "z")]
    messages = [turns[0].message, CALL.result("a result"), turns[1].message]
    return episode(*turns, reward=0.5, messages=messages)


def gradient_run(folder):
    start_run(folder, trainer={"lr": 0.1}, run={"seed": 0})
    add_step(folder, 0, held_out=[answer("easy", "right", 1.0), answer("hard", "wrong", 0.0, 1)])
    broken = replace(failed(), failure=Failure("<u>Error", MARKUP + "\ud83d"))
    hostile = [answer(MARKUP, MARKUP, 0.25), broken]
    add_step(folder, 1, hostile, metrics=TIMES | {"policy/entropy": 2.0})
    cut = answer("q", "v", 0.0, finish="length")
    trained = {(0, 0): [2.0, -1.0, math.nan], (1, 0): [0.5], (1, 2): [-2.0]}
    metrics = TIMES | {"policy/entropy": math.nan, "policy/kl": 0.1, "logprob_gap/max": 1e-6}
    held_out = [answer("hard", "mended", 1.0), answer("easy", "right", 1.0, 1)]
    add_step(folder, 2, [answer("q", "123", 1.0), with_a_tool(), cut], held_out, trained, metrics)
    return folder


def remote_run(folder):
    start_run(folder, trainer={"lr": 0.2}, run={"seed": 0})
    (folder / "tokenizer.json").unlink()
    without_ids = replace(answer("q", "from afar", 1.0), turns=[turn([], [])])
    for step in range(1, 203):
        add_step(folder, step, [without_ids])
    return folder


def thinking(question, thought, reply, reward, group=0):
    """Its prompt has an example of a reply, and its context a text that no message has."""
    only = said(f"SYSTEM {question}", f"<think>\n{thought}\n</think>\n\n{reply}")
    message = {"role": "assistant", "content": reply, "reasoning_content": thought}
    example = {"role": "assistant", "content": "an EXAMPLE"}
    messages = [example, {"role": "user", "content": question}, message]
    made = episode(replace(only, message=message), reward=reward, messages=messages)
    return replace(made, task={"question": question}, group=group)


def long_name(seed, lr="1e-6"):
    return f"qwen3-32b_grpo_dapo-math-17k_lr{lr}_seed{seed}_kl0.001_clip0.28_32k-context_16-nodes"


def seed_run(folder, seed, rewards, lr="1e-6"):
    folder = folder / long_name(seed, lr)
    model = {"path": "/a/long/way/down/to/the/folder/of/the/model/Qwen3-32B"}
    start_run(folder, model=model, trainer={"lr": lr}, run={"seed": seed, "dir": str(folder)})
    for step, reward in enumerate(rewards, start=1):
        parts = ("train/maths", "eval/easy", "eval/data_source/aime", "roles/solver")
        metrics = {f"{part}/reward": reward for part in (*parts, "eval/roles/solver")}
        score = math.nan if (lr, step) == ("1e-5", len(rewards)) else step / 10
        metrics |= {"eval/reward": score, "policy/entropy": 1 / step}
        add_step(folder, step, [answer("q", f"seed {seed}, lr {lr}", reward)], metrics=metrics)
    return folder


def evaluated_run(folder):
    """Of 60 tasks, 47 stays wrong, 5 fails at last, 9 is lost, and the rest below 9 are learned."""
    start_run(folder)
    for step in (0, 1, 2):
        wrong = {47, *[range(9), range(4), [9]][step]}
        held_out = [
            answer(f"task {n}", f"reply {step}-{n}.", float(n not in wrong), n) for n in range(60)
        ]
        if step == 2:
            held_out[5] = replace(failed(), task=held_out[5].task, group=5)
        add_step(folder, step, held_out=held_out)
    mostly_right = [answer("sum", f"is {n}", float(n != 3)) for n in range(8)]
    long = " ".join(["words"] * 3000)
    thoughtful = [
        thinking("riddle", f"{long} NEEDLE {long}", "A cat.", 1.0, 1),
        thinking("riddle", f"maybe a cat, or {MARKUP}", "A riddle has no answer.", 0.5, 1),
    ]
    turns = [said(f"go {n}", f"move {n}.", n - 1 if n else None) for n in range(40)]
    add_step(folder, 3, [*mostly_right, *thoughtful, replace(episode(*turns), group=2)])
    return folder
