"""Killing a run's processes at chosen moments, and comparing the outcome with an unbroken run's."""

import os
import subprocess
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch
from safetensors.torch import load_file

from tests.support.jobs import AGENT, command, read_lines, write_job

STEPS = 14
TITLES = {
    "trainer": "TrainerActor",
    "sampler": "SamplerActor",
    "worker": "RolloutActor",
    "engine": "VLLM::EngineCore",
}
# It waits, so that kills land in rollouts too, and leaves a process of its own running.
_AGENT = "import asyncio, subprocess\nchild = subprocess.Popen(['sleep', '999'])\n" + AGENT.replace(
    "    second =", "    await asyncio.sleep(0.2)\n    second ="
)
_PATIENCE_S = 400


@dataclass(frozen=True)
class Kill:
    victim: str  # "driver", or one of TITLES
    after_step: int
    delay_s: float | None  # None waits for a checkpoint to be half written
    which: int = 0  # of several such processes


def write_chaos_job(folder, model):
    """With every kind of state: a critic, a reference, a schedule, and several updates a step."""
    return write_job(
        folder,
        model,
        _AGENT,
        algorithm={"name": "ppo", "kl_coef": 0.001, "updates_per_batch": 2},
        critic={"updates_per_batch": 1, "epochs_per_batch": 1},
        rollout={"workers": 2},
        trainer={"lr": 1e-3, "warmup_steps": 2, "lr_schedule": "cosine"},
        run={"steps": STEPS, "eval_every": 5, "save_every": 2},
    )


class Chaos:
    def __init__(self, job, run_dir, *overrides):
        self.run_dir, self.log = run_dir, run_dir.with_suffix(".log")
        self._command = command(job, f"run.dir={run_dir}", *overrides)
        self._mark = uuid.uuid4().hex
        self._seen = set()
        self.kills_mid_save = 0

    def run(self, kills):
        self._start()
        try:
            for kill in kills:
                self._carry_out(kill)
            assert self._driver.wait(_PATIENCE_S) == 0, self.log.read_text()
        finally:
            self._driver.poll() is None and self._driver.kill()
        self._assert_nothing_is_left()
        return self

    def assert_equals(self, unbroken):
        for ours, theirs in zip(self._history(), unbroken._history(), strict=True):
            assert ours == theirs
        weights = (load_file(r.run_dir / "export/model.safetensors") for r in (self, unbroken))
        torch.testing.assert_close(*weights, atol=1e-6, rtol=0)

    def _history(self):
        for row in read_lines(self.run_dir / "metrics.jsonl"):
            yield [row.get(key) for key in ("step", "reward/mean", "eval/reward", "policy/lr")]
        for file in sorted(self.run_dir.glob("e*/step_*.jsonl")):
            yield file.name, [(e["task"], e["group"], e["reward"]) for e in read_lines(file)]

    def _start(self):
        with self.log.open("a") as log:
            environment = os.environ | {"CHAOS_MARK": self._mark}
            self._driver = psutil.Popen(
                self._command, stdout=log, stderr=subprocess.STDOUT, env=environment
            )

    def _carry_out(self, kill):
        self._wait_until(lambda: f"step {kill.after_step}/" in self.log.read_text())
        self._wait_until(lambda: self._strikes(kill))
        if kill.victim == "driver":
            self._driver.wait()
            self._assert_nothing_is_left()
            self._start()

    def _strikes(self, kill):
        """False if a restart has already taken the victim, and so the kill would not count."""
        victims = self._wait_until(lambda: self._named(kill.victim))
        victim = victims[kill.which % len(victims)]
        if kill.delay_s is None:
            self._wait_until(self._is_saving, every_s=0.001)
        else:
            time.sleep(kill.delay_s)
        if not _title(victim):
            return False
        self.kills_mid_save += self._is_saving()
        victim.kill()
        return True

    def _is_saving(self):
        partial = self.run_dir.glob("checkpoints/.step_*.partial")
        with suppress(FileNotFoundError):  # an older one is a killed save's
            return any(time.time() - folder.stat().st_mtime < 1 for folder in partial)
        return False

    def _named(self, victim):
        self._seen |= (children := set(self._driver.children(recursive=True)))
        if victim == "driver":
            return [self._driver]
        return sorted((p for p in children if TITLES[victim] in _title(p)), key=lambda p: p.pid)

    def _wait_until(self, condition, every_s=0.02):
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            assert self._driver.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(every_s)
        return result

    def _assert_nothing_is_left(self):
        everyone = psutil.process_iter(["environ"])
        marked = {p for p in everyone if (p.info["environ"] or {}).get("CHAOS_MARK") == self._mark}
        deadline = time.monotonic() + 15
        while left := [title for process in marked | self._seen if (title := _title(process))]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)


def _title(process):
    """Empty for one that has ended."""
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""
