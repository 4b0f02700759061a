#!/usr/bin/env python3
"""Trains a step on ten-turn episodes of real, unmodified agent programs, through the gateway.

Each program is installed in a folder of its own. They then run with a clean environment, in a
network namespace that has only loopback. That needs npm, unshare and ip.

The model is a tiny random Qwen3 with Qwen3's chat template. It could follow no agent, so a script
picks its tokens. Their log-probs are the real sampler's, under any grammar.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1]))

HERE = Path(__file__).parent.resolve()
PACKAGES = {
    "codex": ["@openai/codex@0.177.4"],
    "mini": ["mini-swe-agent==2.4.6", "litellm==1.115.1"],
    "smolagents": ["smolagents[openai]==1.26.0"],
    # It imports the others without requiring them.
    "qwen": ["qwen-agent==0.0.34", "numpy", "soundfile", "python-dateutil", "tqdm"],
}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASK, DONE = "Write the steps into steps.txt.", "All-written"
TURNS, EPISODES, CONTEXT = 10, 2, 32768
MOST_GAP, MOST_COMPUTED = 1e-3, 1.3


def called(name: str, **arguments: str) -> str:
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@dataclass(frozen=True)
class Client:
    package: str
    command: list[str]  # in which {home} is its package's folder, and {url} the gateway's
    runs: Callable[[str], str]  # from a shell's command to the reply that runs it
    ends: str
    env: dict[str, str] = field(default_factory=dict)


CODEX = [
    *("{home}/node_modules/.bin/codex", "exec", "--skip-git-repo-check"),
    *("--sandbox", "workspace-write", "-c", "model_provider=gateway", "-c"),
    'model_providers.gateway={name="gateway", base_url="{url}", env_key="OPENAI_API_KEY"}',
]
SMOLAGENTS = ["{home}/bin/python", str(HERE / "clients/smolagents_agent.py")]
CLIENTS = {
    "codex": Client(
        "codex",
        [*CODEX, "--model", "policy", TASK],
        lambda command: called("exec_command", cmd=command),
        DONE,
    ),
    # For its default model, it sends its tools as input, and runs them from a custom one.
    "codex-default": Client(
        "codex",
        [*CODEX, TASK],
        lambda command: called(
            "exec", input=f"text(await tools.exec_command({{cmd: {command!r}}}))"
        ),
        DONE,
    ),
    "mini-swe-agent": Client(
        "mini",
        ["{home}/bin/mini", "--model", "openai/policy", "--yolo", "--exit-immediately", "-t", TASK],
        lambda command: called("bash", command=command),
        f"{DONE}\n{called('bash', command='echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT')}",
        {
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",
            "LITELLM_LOCAL_MODEL_COST_MAP": "true",
        },
    ),
    "smolagents-tools": Client(
        "smolagents",
        [*SMOLAGENTS, "ToolCallingAgent", TASK],
        lambda command: called("bash", command=command),
        called("final_answer", answer=DONE),
    ),
    "smolagents-code": Client(
        "smolagents",
        [*SMOLAGENTS, "CodeAgent", TASK],
        lambda command: f"Thought: Next.\n<code>\nprint(bash({command!r}))\n</code>",
        f"Thought: Done.\n<code>\nfinal_answer({DONE!r})\n</code>",
    ),
    "qwen-agent": Client(
        "qwen",
        ["{home}/bin/python", str(HERE / "clients/qwen_assistant.py"), TASK],
        lambda command: called("bash", command=command),
        DONE,
    ),
}


def install(package: str, folder: Path) -> None:
    wanted, record = PACKAGES[package], folder / "installed.json"
    if record.exists() and json.loads(record.read_text()) == wanted:
        return
    if package == "codex":
        command = ["npm", "install", "--no-audit", "--no-fund", "--prefix", str(folder)]
    else:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        command = [str(folder / "bin/pip"), "install", "--quiet"]
    subprocess.run([*command, *wanted], check=True)
    record.write_text(json.dumps(wanted))


def save_model(folder: Path) -> None:
    from transformers import AutoTokenizer

    from tests.support import templates, tiny

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens([f"<{s}{tag}>" for tag in ("think", "tool_call") for s in ("", "/")])
    tokenizer.chat_template = templates.sources()["qwen3"]
    tiny.save_model(folder, "qwen3", vocab_size=len(tokenizer), max_position_embeddings=CONTEXT)
    tokenizer.save_pretrained(folder)


class Steering:
    """Stands in for the embedded sampler's draw. A step follows the output of the one before."""

    def __init__(self, client: Client, tokenizer: Any) -> None:
        self._client, self._tokenizer = client, tokenizer
        self.replies: dict[Any, list[int]] = {}  # by the sampler's own record of each

    def __call__(self, scores: Any, generations: list[Any]) -> Any:
        for new in (each for each in generations if each not in self.replies):
            self.replies[new] = self._reply(self._tokenizer.decode(new.tokens))
        return scores.new_tensor([self.replies[g][len(g.logprobs)] for g in generations]).long()

    def _reply(self, prompt: str) -> list[int]:
        if len(self.replies) > 2 * TURNS * EPISODES:
            raise RuntimeError(f"the agent makes no progress. Its prompt ends: {prompt[-2000:]}")
        step = 1 + max(map(int, re.findall(r"step-(\d+)", prompt)), default=0)
        command = f"echo step-$(({step})) | tee -a steps.txt"
        answer = self._client.runs(command) if step < TURNS else self._client.ends
        thought = f"<think>\nThis is reply {len(self.replies)}.\n</think>\n\n"
        return self._tokenizer.encode(f"{thought}{answer}<|im_end|>")


def distinct_prefixes(sequences: list[list[int]]) -> int:
    pairs = pairwise([[], *sorted(sequences)])
    return sum(len(pair[1]) - len(os.path.commonprefix(pair)) for pair in pairs)  # noqa: RUF071


def check(name: str, installs: Path, work: Path) -> bool:
    import pytest
    from transformers import AutoTokenizer

    from agentic_rl.cli.main import main as run_command
    from tests.support.jobs import read_lines, write_job, write_rows
    from tests.support.without_ray import run_without_ray

    client, folder = CLIENTS[name], work / name
    folder.mkdir()
    job = write_job(
        folder,
        work / "model",
        (HERE / "clients/agent.py").read_text(),
        data={"eval": None},
        gateway={"enabled": True},
        algorithm={"entropy_coef": 0.001},  # so that equal rewards leave every token to train
        rollout={
            "backend": "embedded",
            "tasks_per_step": 1,
            "group_size": EPISODES,
            "max_new_tokens": 200,
            "max_context_tokens": CONTEXT,
        },
        run={"steps": 1},
    )
    command = [word.replace("{home}", str(installs / client.package)) for word in client.command]
    steps = [f"step-{step}" for step in range(1, TURNS)]
    task = {"command": command, "env": client.env, "steps": steps, "last_words": DONE}
    write_rows(folder / "train.jsonl", [task | {"number": n} for n in range(2)])
    steering = Steering(client, AutoTokenizer.from_pretrained(work / "model"))
    with pytest.MonkeyPatch.context() as patches:
        run_without_ray(patches)
        patches.setattr("agentic_rl.samplers.embedded.choice._gumbel_max", steering)
        if run_command(["--config-path", str(job)]):
            return False
    [row] = read_lines(folder / "run/metrics.jsonl")
    episodes = read_lines(folder / "run/episodes/step_000001.jsonl")
    sequences = [generation.tokens for generation in steering.replies]
    computed, distinct = row["tokens/computed"], distinct_prefixes(sequences)
    print(
        f"{name}: {sum(map(len, sequences)):,} tokens in {len(sequences)} calls, the longest of "
        f"{max(map(len, sequences)):,}; {distinct:,} distinct; {computed:,.0f} computed; "
        f"gap {row['logprob_gap/max']:.1e}"
    )
    holds = {
        "each episode earns 1": [episode["reward"] for episode in episodes] == [1] * EPISODES,
        f"each has {TURNS} turns": len(sequences) == TURNS * EPISODES,
        "no call is refused": not row.get("agent/refused_calls"),
        "prefixes are shared": computed <= MOST_COMPUTED * distinct,
        "every sampled token is compared": row["logprob_gap/tokens"] == row["tokens/sampled"],
        "the gap is small": row["logprob_gap/max"] < MOST_GAP,
        "there is a gradient": row["policy/grad_norm"] > 0,
    }
    for claim in (claim for claim, is_true in holds.items() if not is_true):
        print(f"{name}: it is not so that {claim}")
    return all(holds.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("installs", type=Path, help="a folder for the programs, which is reused")
    parser.add_argument("--only", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    installs = args.installs.resolve()
    if args.inside:
        failed = [name for name in args.only if not check(name, installs, args.inside)]
        print(f"failed: {', '.join(failed)}" if failed else "all passed")
        return bool(failed)
    for package in sorted({CLIENTS[name].package for name in args.only}):
        install(package, installs / package)
    # Codex's sandbox does not work with a home in the system's temporary folder.
    with tempfile.TemporaryDirectory(prefix=".check_clients-", dir=Path.home()) as work:
        save_model(Path(work, "model"))
        as_root = ["--map-root-user"] if os.geteuid() else []
        alone = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        again = [sys.executable, __file__, str(installs), "--inside", work, "--only", *args.only]
        clean = {"PATH": os.environ["PATH"], "HOME": work, "PYTHONPATH": str(HERE.parent)}
        return subprocess.run([*alone, *again], env=clean, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
