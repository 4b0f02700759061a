"""Every fenced block of every page, taken from the page and followed as a reader would."""

import asyncio
import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
from PIL import Image

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.chat_models import PolicySettings
from agentic_rl.cli.main import main
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.online import OnlineService
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feedback import FeedbackFeed
from agentic_rl.models.config import ModelConfig
from agentic_rl.runtime.side_loop import SideLoop
from agentic_rl.weights.hf_folder import WeightFiles
from tests.docs import not_run
from tests.docs.pages import ORIGINALS, PAGES, command_lines, without_comment
from tests.docs.reader import TASK, Reader
from tests.docs.shell import RealShell, Shell
from tests.support import embodied
from tests.support.jobs import REPOSITORY, read_lines
from tests.support.local import make_sampler
from tests.support.scripted import scripted_policy
from tests.support.services import completion, service
from tests.support.tiny import VOCABULARY, save_model
from tests.support.without_ray import run_without_ray

# test_readmes.py holds the translations' blocks to the English ones.
PLAYED = [page for page in PAGES if page.blocks and page not in ORIGINALS]
WITH_RAY_TOO = ("README.md", "first-agent.md")
PROGRAM = """\
import json, os, sys, urllib.request
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": sys.argv[2]}]})
url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"]
headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
request = urllib.request.Request(f"{url}/chat/completions", body.encode(), headers)
print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


@pytest.fixture
def checkout(tiny, tmp_path, monkeypatch):
    """A working directory with the examples and a new project. The hub's model is a tiny one."""
    cached = tmp_path / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct"
    shutil.copytree(tiny(), cached / "snapshots" / (commit := "0" * 40))
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(commit)
    for name, value in {"HF_HUB_CACHE": str(cached.parent), "HF_HUB_OFFLINE": True}.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv(name, str(value))
    for name in ("configs", "examples"):
        ignore = shutil.ignore_patterns("runs", "games")
        shutil.copytree(REPOSITORY / name, tmp_path / "checkout" / name, ignore=ignore)
    monkeypatch.chdir(tmp_path / "checkout")
    monkeypatch.setenv("PATH", f"{Path.cwd()}:{Path(sys.executable).parent}", prepend=":")
    assert main(["init", "."]) == 0
    with mock.patch.dict(os.environ):  # which the pages change
        yield


@pytest.mark.slow
@pytest.mark.parametrize("page", PLAYED, ids=str)
def test_a_reader_can_follow(page, checkout, tiny, capfd, monkeypatch, request):
    if str(page) == "tools.md":
        request.getfixturevalue("needs_bubblewrap")
    (embodied.run_without_ray if str(page) == "embodied.md" else run_without_ray)(monkeypatch)
    follow(page, Reader(Shell(tiny()), capfd), tiny)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PLAYED if str(page) in WITH_RAY_TOO], ids=str)
def test_with_real_processes_a_reader_can_follow(page, checkout, tiny, capfd):
    follow(page, Reader(RealShell(tiny()), capfd), tiny)


def test_only_commands_of_the_manual_are_excused():
    scripts = (block for page in PLAYED for block in page.blocks if block.language == "bash")
    lines = {without_comment(line).strip() for block in scripts for line in command_lines(block)}
    assert not_run.COMMANDS - lines == set()


def follow(page, reader, tiny):
    with ExitStack() as cleanup:
        if prepare := SCENES.get(str(page)):
            prepare(reader, tiny, cleanup)
        for block in page.blocks:
            reader.follow(block)
        if check := OUTCOMES.get(str(page)):
            check(reader, tiny)


def a_trained_run(reader, *_):
    reader.shell.run("agentic_rl --config-path params.yaml run.steps=2")
    for name in ("easy.jsonl", "hard.jsonl"):
        shutil.copy("test.jsonl", name)


def a_model_to_convert(*_):
    save_model(Path("Qwen2.5-7B"), "qwen2", num_key_value_heads=4)


def a_program(*_):
    Path("my-agent").write_text(f"#!{sys.executable}\n{PROGRAM}")
    Path("my-agent").chmod(0o755)


def teachers_and_their_data(_, tiny, __):
    for name in ("medical-model", "base-model"):
        shutil.copytree(tiny(), name)
    for name in ("demonstrations", "medical", "general"):
        shutil.copy("train.jsonl", f"{name}.jsonl")


def a_model_that_calls_a_tool(reader, *_):
    def reply(prompt):
        if "answer.txt" in prompt:
            return "Done." if "Result:" in prompt else "<bash>echo 42 >answer.txt</bash>"
        is_unanswered = "divide" in prompt and "Result: 42" not in prompt
        return '<divide>{"a": 84, "b": 2}</divide>' if is_unanswered else "42"

    reader.replies = reply


def a_model_that_sees(reader, tiny, _):
    def try_agent(solve):
        folder, task = tiny("vision"), TASK | {"image": Image.new("RGB", (20, 20))}
        keys = ModelConfig(path="", tool_format="tags", vision=True)
        policy = PolicySettings(keys, 512, VOCABULARY, TemplateChoice()).open(
            folder, make_sampler(folder)
        )
        request = GroupRequest(0, task, 1, SamplingSettings(4), seed=0)
        [group] = asyncio.run(FunctionRunner(solve, policy, 60, 1).run([request]))
        assert not group.episodes[0].failure
        assert len(group.episodes[0].turns[0].images) == 1

    reader.try_agent = try_agent


def a_paid_api(reader, _, cleanup):
    url, _ = cleanup.enter_context(service(lambda _: completion(r"\boxed{675}")))
    os.environ["DEEPSEEK_BASE_URL"] = url


def a_server(reader, _, cleanup):
    """`serve`'s own service, on a scripted model, with the key that the page has just made."""
    run, loop = reader.shell.run, SideLoop("serve")

    async def start():
        feed = FeedbackFeed(Path("feedback.db").absolute(), 1, 9, Checkpoints(Path.cwd(), 1))
        key = os.environ["AGENTIC_RL_API_KEY"]
        online = OnlineService(scripted_policy(), SamplingSettings(9), GatewayConfig(), feed, key)
        listening = online.listening("127.0.0.1", 0)
        reader.port = await listening.__aenter__()
        cleanup.callback(lambda: loop.submit(listening.__aexit__(None, None, None)).result())
        feed.admit([1])

    def run_or_serve(line):
        run(line)
        if line.startswith("agentic_rl serve"):
            loop.submit(start()).result()

    reader.shell.run = run_or_serve


def it_resumed_to_the_end(reader, _):
    steps = [row["step"] for row in read_lines(Path("runs/first/metrics.jsonl"))]
    assert steps == list(range(len(steps)))
    assert "Resuming after step" in reader.output
    assert "pass@1" in reader.output
    assert Path("runs/first/report.html").is_file()


def it_resumed_and_exported_new_weights(reader, tiny):
    it_resumed_to_the_end(reader, tiny)
    loaded = reader.names["generate"].model.state_dict()
    assert any(not torch.equal(loaded[name], old) for name, old in WeightFiles(tiny()).items())


def the_model_came_back_unchanged(*_):
    restored, original = (dict(WeightFiles(Path(name))) for name in ("restored", "Qwen2.5-7B"))
    torch.testing.assert_close(restored, original, atol=0, rtol=0)


# What a page takes for granted, and what must hold after it, beyond that nothing failed.
SCENES = {
    "checkpoints.md": a_trained_run,
    "converting.md": a_model_to_convert,
    "evaluation.md": a_trained_run,
    "gateway.md": a_program,
    "methods.md": teachers_and_their_data,
    "models.md": a_model_that_sees,
    "serving.md": a_server,
    "tools.md": a_model_that_calls_a_tool,
    "training-free.md": a_paid_api,
}
OUTCOMES = {
    "README.md": it_resumed_to_the_end,
    "converting.md": the_model_came_back_unchanged,
    "first-agent.md": it_resumed_and_exported_new_weights,
}
