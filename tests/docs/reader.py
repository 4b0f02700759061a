"""Does what a page's blocks say, in order, in the working directory."""

import asyncio
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

from agentic_rl.cli.main import main
from agentic_rl.config.load import load_job
from agentic_rl.testing import ScriptedModel
from tests.docs.pages import command_lines
from tests.docs.shell import Shell

TASK = {"question": "What is 84/2?", "answer": "42", "seed": 42}


@dataclass
class Reader:
    shell: Shell
    capture: Any
    replies: Any = "42"  # with which the page's agents must earn a reward of 1
    port: int | None = None  # of the test's server, in place of `serve`'s default
    output: str = ""
    names: dict = field(default_factory=lambda: {"__name__": "__main__"})

    def follow(self, block):
        if block.file:
            Path(block.file).write_text(block.text, encoding="utf-8")
        if not (action := getattr(self, f"_{block.language or 'usage'}", None)):
            pytest.fail(f"line {block.line}: no test for a block in {block.language!r}")
        action(block)
        self.output += self.capture.readouterr().out

    def try_agent(self, solve):
        episode = asyncio.run(ScriptedModel(self.replies).run(solve, TASK))
        assert episode.reward == 1, episode.failure

    def _bash(self, block):
        for line in command_lines(block):
            self.shell.run(line)

    def _usage(self, block):
        """A command's synopsis has only words that its --help has."""
        program, command, *words = re.findall(r"[\w-]+", block.text)
        assert program == "agentic_rl", f"line {block.line}: the block names no language"
        with pytest.raises(SystemExit, match="0"):
            main([command, "--help"])
        assert set(words) <= set(re.findall(r"[\w-]+", self.capture.readouterr().out))

    def _python(self, block):
        code = block.text
        if block.file and '"__main__"' in code:  # a script, which a command will run
            return
        if "127.0.0.1:8000" in code:
            assert self.port, "this page has no server"
            code = code.replace("127.0.0.1:8000", f"127.0.0.1:{self.port}")
        exec(compile(code, f"line {block.line} of the page", "exec"), self.names)
        for name in re.findall(r"^(?:async )?def (solve|test_\w+)", code, re.MULTILINE):
            if name != "solve":
                self.names[name]()
            elif not block.file:  # a saved one is run by the commands that follow
                self.try_agent(self.names[name])

    def _yaml(self, block):
        file = Path(block.file or "with_fragment.yaml")
        if not block.file:
            file.write_text(f"defaults: [params, _self_]\n{block.text}", encoding="utf-8")
        assert load_job(file, []).warnings == []

    def _jsonl(self, block):
        assert block.file, "data that no command reads"
        assert all(isinstance(json.loads(line), dict) for line in block.text.splitlines())

    def _text(self, block):
        """A tiny model's scores are not the page's, so a decimal stands for any."""
        lines = (re.escape(line).replace(r"\.\.\.", r"[^«]*?") for line in block.text.splitlines())
        for line in lines:
            pattern = re.sub(r"\d+\\\.\d+", r"-?[\\d.]+", line)
            assert re.search(f"^{pattern}", self.output, re.MULTILINE), f"{line}\n{self.output}"
