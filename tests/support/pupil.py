"""A scripted API model that answers rightly once a lesson about its topic is in the prompt."""

import json
import re
import threading
from collections import Counter

import yaml

from tests.support.services import completion

TOPICS = ("apples", "boats", "clocks")
# Each member of a group makes its own draw, so the model's luck does not depend on timing.
AGENT = """
async def solve(task, chat):
    dialogue = getattr(chat._dialogue, "_plain", chat._dialogue)
    asked = [{"role": "user", "content": f"{task['question']} (draw {dialogue._seed})"}]
    first = await chat.complete(asked)
    second = await chat.complete([*asked, first.message, {"role": "user", "content": "Sure?"}])
    return float(second.text == task["answer"])
"""
STAGES = {"You review": "summary", "You compare": "critique", "You keep": "update"}


def lesson(topic):
    return rf"When asked about {topic}, use \frac and \times."


def stage_of(body):
    opening = body["messages"][0]["content"]
    return next((stage for start, stage in STAGES.items() if opening.startswith(start)), "rollout")


def pupil(body):
    messages, stage = body["messages"], stage_of(body)
    if stage == "rollout":
        prompt = "\n".join(message["content"] for message in messages)
        topic, draw = re.search(r"(\w+) \d+\? \(draw (\d+)\)", prompt).groups()
        is_lucky = body["temperature"] and int(draw) % 2
        return completion(topic if lesson(topic) in prompt or is_lucky else "no idea")
    material = json.loads(messages[-1]["content"])
    if stage == "summary":
        return completion(f"Well.\n<summary>{material['attempt'][-4]['content']}</summary>")
    edits = material.get("proposals") or [f"ADD: {lesson(material['task']['answer'])}"]
    return completion("Well.\n<edits>\n" + "\n".join(edits) + "\n</edits>")


class Tally:
    """Counts the calls of each stage that the pupil has answered."""

    def __init__(self):
        self.stages, self.lock = Counter(), threading.Lock()

    def __call__(self, body):
        with self.lock:
            self.stages[stage_of(body)] += 1
        return pupil(body)


def write_library_job(folder, url):
    folder.mkdir(exist_ok=True)
    (folder / "agent.py").write_text(AGENT)
    (folder / ".env").write_text("OPENAI_API_KEY=sk-secret\n")
    for name, numbers in (("train", range(2)), ("test", range(2, 5))):
        rows = ({"question": f"{t} {n}?", "answer": t} for t in TOPICS for n in numbers)
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config = {
        "model": {"path": "pupil", "base_url": url, "api_key_env": "OPENAI_API_KEY"},
        "data": {"train": "train.jsonl", "eval": "test.jsonl"},
        "agent": {"path": "agent.py:solve"},
        "algorithm": {"name": "training_free_grpo"},
        "rollout": {"backend": "remote", "tasks_per_step": 2, "group_size": 4},
        "run": {"dir": "run", "steps": 4},
    }
    (folder / "params.yaml").write_text(yaml.safe_dump(config))
    return folder / "params.yaml"
