"""The watchdog's verdicts on scripted nodes. It counts rounds, so no test depends on the clock."""

import asyncio
from contextlib import nullcontext

import pytest

from agentic_rl.cluster import watchdog as module
from agentic_rl.cluster.actor import Actor, ActorPlacement
from agentic_rl.cluster.monitor import Member, Stack
from agentic_rl.cluster.node_actor import NodeActor
from agentic_rl.cluster.reaper import marks
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime.log import printed_by
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.runtime.stopwatch import Stopwatch

LIMIT_S, ROUNDS = 600, 120  # of 5 s
RANKS = {Member("trainer", n) for n in range(4)}
SAMPLER = Member("sampler", 1)


class Run:
    """Four ranks and two samplers on one node, whose rounds take no time."""

    def __init__(self, monkeypatch, stalled):
        self.stalled, self.rounds, self.ended = stalled, 0, []
        self.warnings = []
        self.is_silent, self.restarts = False, Restarts(3)
        sleep = asyncio.sleep
        monkeypatch.setattr(asyncio, "sleep", lambda _: sleep(0))
        monkeypatch.setattr(Actor, "launch", lambda role, *_: Actor(role, None, 1, 1))
        monkeypatch.setattr(Actor, "kill", lambda _: None)
        monkeypatch.setattr(module, "exiting_if_stuck", lambda *_: nullcontext(Stopwatch()))

    async def call(self, method, members):
        if self.is_silent:
            await asyncio.Future()
        if method is NodeActor.stalled:
            self.rounds += 1
            return self.stalled & set(members)
        if method is NodeActor.end:
            self.ended += members
            self.stalled = self.stalled - set(members)
        return [Stack(member, "here", f"as a {member.role}") for member in members]

    def watch(self, rounds, *, calls_trainer=True):
        async def scenario():
            watchdog, place = (
                module.Watchdog({"a": self}, LIMIT_S, self.restarts),
                ActorPlacement("a", marks("/")),
            )
            async with watchdog.watching():
                trainer = await watchdog.launch("trainer", object, dict.fromkeys(range(4), place))
                await watchdog.launch("sampler", object, dict.fromkeys(range(2), place))
                trainer.actors[0].calls += calls_trainer
                while self.rounds < rounds:
                    await asyncio.sleep(0)

        with printed_by(lambda line: self.warnings.append(line.removeprefix("warning: "))):
            asyncio.run(scenario())


def test_a_phase_may_take_any_time_while_one_rank_advances(monkeypatch):
    run = Run(monkeypatch, RANKS - {Member("trainer", 2)})
    run.watch(10 * ROUNDS)
    assert (run.warnings, run.ended) == ([], [])


def test_a_trainer_with_no_call_owes_no_progress(monkeypatch):
    run = Run(monkeypatch, RANKS)
    run.watch(3 * ROUNDS, calls_trainer=False)
    assert not run.warnings


@pytest.mark.parametrize(("is_stopping", "limit_s"), [(False, 600), (True, 60)])
def test_a_stuck_trainer_is_reported_and_dies(monkeypatch, is_stopping, limit_s):
    run = Run(monkeypatch, RANKS)
    run.restarts.is_stopping = is_stopping
    with pytest.raises(ProcessDiedError, match=f"trainer .*no progress for {limit_s} s"):
        run.watch(2 * ROUNDS)
    assert 0 <= run.rounds - limit_s / 5 <= 3  # answers are read a round late
    [warning] = run.warnings
    assert warning.endswith("\ntrainer 0-3 (4 processes): as a trainer")


def test_a_trainer_that_waits_for_a_stuck_sampler_is_shown_and_spared(monkeypatch):
    run = Run(monkeypatch, RANKS | {SAMPLER})
    run.watch(ROUNDS + ROUNDS // 2)
    assert run.ended == [SAMPLER]
    [warning] = run.warnings
    assert warning.startswith("a sampler made no progress for 600 s")
    assert "sampler 1 (here)" in warning
    assert "trainer 0-3" in warning


def test_a_node_that_does_not_answer_is_dead(monkeypatch):
    run = Run(monkeypatch, set())
    run.is_silent = True
    with pytest.raises(ProcessDiedError, match=r"node .*no answer for 600 s"):
        run.watch(1)
