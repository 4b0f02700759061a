"""The manual's commands. Bash expands each line, and a program that is not known here fails."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from agentic_rl.app import jobs
from agentic_rl.app.doctor import command as doctor
from agentic_rl.cli.main import main
from agentic_rl.loop.training import Training
from tests.docs import not_run
from tests.docs.pages import without_comment
from tests.support.jobs import REPOSITORY

OURS = ("agentic_rl", "script/run.sh")
SMALL = [
    "rollout.tasks_per_step=2",
    "rollout.group_size=2",
    "rollout.max_new_tokens=4",
    "data.max_eval_tasks=3",
    "cluster.device=cpu",
]
_FOR_BASH_ITSELF = re.compile(r"(cd|echo|export) |\w+=(\"[^\"]*\"|\S*)$")


class Shell:
    """Runs our command in this process, which saves importing torch and starting Ray each time."""

    def __init__(self, model):
        self._model = model

    def run(self, line):
        command = without_comment(line).strip()
        if _FOR_BASH_ITSELF.match(command):
            _adopt_effects(command)
            return
        program, *words = _bash(f"printf '%s\\0' {command}")
        if command in not_run.COMMANDS:
            _check_without_running(program, words)
        elif program in OURS:
            is_job = "--config-path" in words and words[0] != "preprocess"
            is_job &= "configs/embodied/" not in command
            words += SMALL if is_job else []
            (self.kill_midway if "Ctrl-C" in line else self.finish)(words)
        elif program == "python":
            subprocess.run([sys.executable, *words], check=True)
        elif (program, words[:1]) == ("hf", ["download"]):
            shutil.copytree(self._model, words[words.index("--local-dir") + 1])
        else:
            pytest.fail(f"teach {__file__} to run `{command}`, or list it in {not_run.__file__}")

    def finish(self, words):
        assert main(words) == 0

    def kill_midway(self, words):
        """Once there is a checkpoint, and a later step that it lacks."""
        step = Training._step

        async def dying(training, number):
            await training.checkpoints.wait()
            if (saved := training.checkpoints.latest()) and saved.step < number - 1:
                raise KeyboardInterrupt
            await step(training, number)

        with mock.patch.object(Training, "_step", dying):
            assert main(words) == 75


class RealShell(Shell):
    """Runs the installed command, with Ray."""

    _COMMAND = Path(sys.executable).with_name("agentic_rl")

    def finish(self, words):
        subprocess.run([self._COMMAND, *words], check=True)

    def kill_midway(self, words):
        with subprocess.Popen([self._COMMAND, *words], stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                print(line, end="")
                if any(Path().glob("runs/*/checkpoints/step_*[0-9]")):
                    run.kill()
                    break
        assert run.returncode == -9


def _bash(script):
    """Returns what it prints between zero bytes."""
    output = subprocess.check_output(["bash", "--norc", "-eu", "-c", script], text=True)
    return output.split("\0")[:-1]


def _adopt_effects(command):
    variables = dict(pair.split("=", 1) for pair in _bash(f"set -a; {command}; env -0"))
    os.environ.update(variables)
    os.chdir(variables["PWD"])


def _check_without_running(program, words):
    if program in OURS:
        with (
            mock.patch.object(jobs, "train_job") as train,
            mock.patch.object(doctor, "_check_machine") as check,
        ):
            assert main(words) == 0
        assert train.called or check.called
    elif program == "ray":
        from ray.scripts.scripts import cli

        cli.commands[words[0]].make_context(words[0], words[1:])
    elif program == "pip":
        extras = (REPOSITORY / "pyproject.toml").read_text().split("optional-dependencies]")[1]
        for names in re.findall(r"\[(.*)\]", words[-1]):
            assert all(f"\n{name} = [" in extras for name in names.split(","))
    elif "/" in program:
        assert os.access(REPOSITORY / program, os.X_OK)
