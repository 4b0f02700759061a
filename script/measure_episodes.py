"""Measure how an episode's memory, bytes and CPU time grow with its turns.

python script/measure_episodes.py [--turns 20 200]

Each observation has 200 tokens, and each reply about 40. A scripted sampler stands in for the
model, and its time is left out. `render` is the time of the chat template alone on the same calls.
"""

import argparse
import asyncio
import gc
import pickle
import random
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

from transformers import AutoTokenizer

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.episode import Episode, Message
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.loop.episode_json import as_bytes

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "file line test error value result table found open read path name data"
KEEPING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FORGETTING = KEEPING.replace("m.content", "m.content.split('</think>')[-1]")

View = Callable[[list[Message]], list[Message]]


def old_outputs_shortened(history: list[Message]) -> list[Message]:
    old = [m | {"content": m["content"][:40]} if m["role"] == "user" else m for m in history[:-9]]
    return old + history[-9:]


KINDS: dict[str, tuple[str, View]] = {
    "appended": (KEEPING, list),
    "reasoning dropped": (FORGETTING, list),
    "outputs shortened": (KEEPING, old_outputs_shortened),
    "step counter": (KEEPING, lambda h: [{"role": "system", "content": f"Step {len(h)}"}, *h]),
    "sliding window": (KEEPING, lambda history: history[-31:]),
}


class Run:
    """One episode, and the sampler that serves it."""

    def __init__(self, tokenizer: Any, view: View, turns: int) -> None:
        draw = random.Random(0)

        def text(words: int) -> str:
            return " ".join(draw.choices(WORDS.split(), k=words))

        self._tokenizer, self._view, self._turns, self._text = tokenizer, view, turns, text
        replies = (f"<think>{text(25)}</think>{text(10)}<|im_end|>" for _ in range(turns))
        self._replies = iter(list(map(tokenizer.encode, replies)))
        self.chat_s = self.render_s = 0.0

    async def sample(self, request: SampleRequest) -> Sample:
        ids = list(next(self._replies))
        return Sample(ids, [-0.5] * len(ids), "stop", version=0)

    async def play(self) -> Episode:
        codec = TextCodec(self._tokenizer, frozenset({self._tokenizer.eos_token_id}))
        dialogue = Policy(self, codec, 2**20, len(self._tokenizer)).dialogue(0, 0)
        chat, history = Chat(dialogue, SamplingSettings(64)), list[Message]()
        for _ in range(self._turns):
            history.append({"role": "user", "content": self._text(200)})
            shown, start = self._view(history), time.process_time()
            self._tokenizer.apply_chat_template(shown, add_generation_prompt=True, tokenize=False)
            rendered = time.process_time()
            history.append((await chat.complete(shown)).message)
            self.chat_s += time.process_time() - rendered
            self.render_s += rendered - start
        self.live_bytes = tracemalloc.get_traced_memory()[0]
        return Episode({}, 0, dialogue.recording.turns, 1.0, messages=dialogue.recording.messages)


def measure(tokenizer: Any, view: View, turns: int) -> dict[str, float]:
    """Times are the least of three runs."""
    runs = [Run(tokenizer, view, turns) for _ in range(4)]
    episodes = [asyncio.run(run.play()) for run in runs[1:]]
    start = time.process_time()
    to_batch(episodes[:1])
    batch_s = time.process_time() - start
    tracemalloc.start()
    asyncio.run(runs[0].play())
    tracemalloc.stop()
    return {
        "live MB": runs[0].live_bytes / 1e6,
        "sent MB": len(pickle.dumps(episodes[0])) / 1e6,
        "saved MB": len(as_bytes(episodes[0])) / 1e6,
        "Chat ms": 1e3 * min(run.chat_s for run in runs[1:]),
        "render ms": 1e3 * min(run.render_s for run in runs[1:]),
        "to_batch ms": 1e3 * batch_s,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, nargs=2, default=[20, 200])
    few, many = parser.parse_args().turns
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    gc.freeze()  # or a collection that walks the libraries' objects is charged to one call
    for kind, (template, view) in KINDS.items():
        tokenizer.chat_template = template
        short, long = measure(tokenizer, view, few), measure(tokenizer, view, many)
        print(f"{kind}, {few} and {many} turns")
        for name, value in short.items():
            print(f"  {name:12}{value:9.2f}{long[name]:9.2f}{long[name] / value:7.1f}x", flush=True)


if __name__ == "__main__":
    main()
