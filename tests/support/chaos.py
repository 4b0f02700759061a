"""Injecting faults into a real run, and comparing its outcome with an unbroken run's."""

import functools
import os
import random
import re
import shutil
import signal
import subprocess
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from safetensors.torch import load_file

from tests.support.jobs import AGENT, command, read_lines, write_job

TITLES = {
    "trainer": "TrainerActor",
    "sampler": "SamplerActor",
    "worker": "RolloutWorker",
    "engine": "VLLM::EngineCore",
}
# It waits, so that faults land in rollouts too. It leaves a daemon that has none of its variables,
# which only its name gives away.
_AGENT = """
import asyncio, os, subprocess
daemon = f"exec -a {os.environ['CHAOS_MARK']} sleep 9999 &"
subprocess.run(["bash", "-c", daemon], env={}, start_new_session=True, stdout=-3, stderr=-3)
""" + AGENT.replace("    second =", "    await asyncio.sleep(0.2)\n    second =")
_PATIENCE_S = 900  # for one fault to be mended, on a machine that may be very busy
_DISK = "64m"
_MOUNT = ["unshare", "--map-root-user", "--mount", "sh", "-ec"]


@dataclass(frozen=True)
class Fault:
    """`kill` and `freeze` signal the victim, and `stick` blocks it in the middle of a call.

    `damage` kills the driver and spoils the newest checkpoint. `fill` leaves the disk no room.
    """

    kind: str
    victim: str = "driver"  # or one of TITLES
    delay_s: float | None = 0.0  # after a step; None waits for a checkpoint to be half written
    seed: int = 0  # chooses among several processes, files, or ways


class _FinishedError(Exception):
    """The run has too few steps left for a fault."""


def write_chaos_job(folder, model, steps, stall_timeout_s=10):
    """With every kind of state: a critic, a reference, a schedule, and several updates a step."""
    run = {"steps": steps, "eval_every": 5, "save_every": 2, "stall_timeout_s": stall_timeout_s}
    return write_job(
        folder,
        model,
        _AGENT,
        algorithm={"name": "ppo", "kl_coef": 0.001, "updates_per_batch": 2},
        critic={"updates_per_batch": 1, "epochs_per_batch": 1},
        rollout={"workers": 2},
        trainer={"lr": 1e-3, "warmup_steps": 2, "lr_schedule": "cosine"},
        run=run | {"max_restarts": 10},
    )


@functools.cache
def can_mount():
    return not subprocess.run(
        ["sh", "-c", '"$@"', "-", *_MOUNT, "mount -t tmpfs none /mnt"], capture_output=True
    ).returncode


class Chaos:
    """One run, whose command is repeated whenever a fault has ended it."""

    def __init__(self, job, run_dir, *overrides, **variables):
        self.run_dir, self.log = run_dir, run_dir.with_suffix(".log")
        self._command = command(job, f"run.dir={run_dir}", *overrides)
        self._mark = f"chaos-{uuid.uuid4().hex}"
        self._blocked = run_dir.with_suffix(".blocked")  # made by a process that `stick` has caught
        own = {"CHAOS_MARK": self._mark, "CHAOS_BLOCKED": str(self._blocked)}
        self._variables = os.environ | variables | own
        self._view = run_dir  # as this process reaches it
        self._seen = set()
        self._step, self._steps, self._read = -1, float("inf"), 0
        self.injected = []  # the faults that landed

    def run(self, faults, say=lambda _: None):
        """Injects the faults in order, for as long as the run has steps left."""
        with ExitStack() as stack:
            if any(fault.kind == "fill" for fault in faults) and can_mount():
                self._mount_own_disk(stack)
            self._start()
            stack.callback(self._kill_driver)
            with suppress(_FinishedError):
                self._wait_for_step(1)
                for fault in faults:
                    if self._step > self._steps - 4:
                        break
                    what = getattr(self, f"_{fault.kind}")(fault)
                    self.injected.append(fault)
                    # The next step may have been all but done, so the one after shows recovery.
                    struck_at = self._furthest_step()
                    try:
                        self._wait_for_step(struck_at + 2)
                    finally:
                        say(f"after step {struck_at}: {what}")
            self._wait_for_exit(0)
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

    def _kill(self, fault):
        when = self._signal(fault, signal.SIGKILL)
        if fault.victim == "driver":
            self._wait_for_exit(-signal.SIGKILL, 0)
            self._start()
        return f"killed the {fault.victim}{when}"

    def _freeze(self, fault):
        return f"froze the {fault.victim}{self._signal(fault, signal.SIGSTOP)}"

    def _stick(self, fault):
        """See support/startup. The run is then told to stop, once."""
        while not self._blocked.exists():
            when = self._signal(replace(fault, delay_s=0.02), signal.SIGRTMIN)
        self._blocked.unlink()
        self._driver.terminate()
        self._wait_for_exit(1)
        self._start()
        return f"blocked the {fault.victim}{when}, and sent SIGTERM"

    def _damage(self, fault):
        self._wait_until(lambda: len(self._checkpoints()) > 1)
        self._signal(fault, signal.SIGKILL)
        self._wait_for_exit(-signal.SIGKILL, 0)
        rng, newest = random.Random(fault.seed), self._checkpoints()[-1]
        file = rng.choice(sorted(path for path in newest.rglob("*") if path.is_file()))
        data, way = file.read_bytes(), rng.choice(["zeroed", "cut", "changed", "removed"])
        at = rng.choice([n for n, byte in enumerate(data[:-1]) if byte > ord(" ")])
        if way == "removed":
            file.unlink()
        else:
            rest = {"zeroed": bytes(len(data) - at), "cut": b""}
            file.write_bytes(data[:at] + rest.get(way, bytes([data[at] ^ 1]) + data[at + 1 :]))
        self._start()
        return f"killed the driver, and {way} {file.relative_to(newest.parent)}"

    def _fill(self, fault):
        """Where no disk can be mounted, the trainer may write no large file."""
        room = random.Random(fault.seed).choice([0, 2**12, 2**16, 2**18])
        ballast, said = self._view.with_name("ballast"), self.log.read_text().count("cannot write")
        self._wait_for_moment(fault)
        if self._view == self.run_dir:
            for rank in self._wait_until(lambda: self._named("trainer")):
                rank.rlimit(psutil.RLIMIT_FSIZE, (2**12, 2**12))
        else:
            with ballast.open("wb", buffering=0) as file:
                with suppress(OSError):
                    while True:
                        file.write(bytes(2**20))
                file.truncate(file.tell() - room)
        if self._wait_for_exit(1, 0):  # a last save may have had room, as it frees an older one
            assert self.log.read_text().count("cannot write") > said, self._tail()
        ballast.unlink(missing_ok=True)
        self._start()
        if self._view == self.run_dir:
            return "limited the size of the trainer's files"
        return f"filled the disk to its last {room} bytes"

    def _mount_own_disk(self, stack):
        """In a namespace that only the run enters, and that ends with this process."""
        (disk := self.run_dir.with_suffix(".disk")).mkdir()
        script = f'mount -t tmpfs -o size={_DISK} none "$0"; echo; exec cat'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = stack.enter_context(subprocess.Popen([*_MOUNT, script, disk], **pipes))
        assert holder.stdout.readline()
        enter = ["nsenter", f"--target={holder.pid}", "--user", "--mount", "--preserve-credentials"]
        self._command = [*enter, f"--wd={Path.cwd()}", *self._command, f"run.dir={disk / 'run'}"]
        self._view = Path(f"/proc/{holder.pid}/root{disk}/run")
        self._view.mkdir()
        stack.callback(shutil.copytree, self._view, self.run_dir)

    def _start(self):
        with self.log.open("a") as log:
            self._driver = psutil.Popen(
                self._command, stdout=log, stderr=subprocess.STDOUT, env=self._variables
            )

    def _kill_driver(self):
        if self._driver.poll() is None:
            self._driver.kill()

    def _signal(self, fault, number):
        while True:
            victims = self._wait_until(lambda: self._named(fault.victim))
            victim = victims[fault.seed % len(victims)]
            self._wait_for_moment(fault)
            with suppress(psutil.NoSuchProcess):  # a restart may have taken it
                when = " in a save" if self._is_saving() else ""
                victim.send_signal(number)
                return when

    def _wait_for_moment(self, fault):
        if fault.delay_s is None:
            self._wait_until(self._is_saving, every_s=0.002)
        else:
            time.sleep(fault.delay_s)

    def _is_saving(self):
        partial = self._view.glob("checkpoints/.step_*.writing")
        with suppress(FileNotFoundError):  # an older one is a killed save's
            return any(time.time() - folder.stat().st_mtime < 1 for folder in partial)
        return False

    def _checkpoints(self):
        found = self._view.glob("checkpoints/step_*")
        return sorted(path for path in found if re.fullmatch(r"step_\d+", path.name))

    def _named(self, victim):
        self._seen |= (children := set(self._driver.children(recursive=True)))
        if victim == "driver":
            return [self._driver]
        return sorted((p for p in children if TITLES[victim] in _title(p)), key=lambda p: p.pid)

    def _furthest_step(self):
        with self.log.open("rb") as log:
            log.seek(self._read)
            lines = log.read().rpartition(b"\n")[0]
        self._read += len(lines)
        for step, steps in re.findall(rb"(?m)^step (\d+)/(\d+)", lines):
            self._step, self._steps = max(self._step, int(step)), int(steps)
        return self._step

    def _wait_for_step(self, step):
        self._wait_until(lambda: self._furthest_step() >= step)

    def _wait_until(self, condition, every_s=0.05):
        deadline = time.monotonic() + _PATIENCE_S
        while not (result := condition()):
            if self._driver.poll() == 0:
                raise _FinishedError
            assert self._driver.poll() is None, self._tail()
            assert time.monotonic() < deadline, self._tail()
            time.sleep(every_s)
        return result

    def _wait_for_exit(self, *expected):
        """Returns the status, once nothing that the run started is left."""
        status = self._driver.wait(_PATIENCE_S)
        assert status in expected, f"status {status}:\n{self._tail()}"
        marked = {
            process
            for process in psutil.process_iter(["environ"])
            if self._mark in ((process.info["environ"] or {}).get("CHAOS_MARK"), _name(process))
        }
        deadline = time.monotonic() + 60
        while left := [title for process in marked | self._seen if (title := _title(process))]:
            assert time.monotonic() < deadline, left
            time.sleep(0.1)
        self._seen.clear()
        return status

    def _tail(self):
        return self.log.read_text()[-6000:]


def _name(process):
    return _title(process).partition(" ")[0]


def _title(process):
    """Empty for one that has ended."""
    with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        return " ".join(process.cmdline()) if process.is_running() else ""
    return ""
