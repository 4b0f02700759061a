import asyncio
from pathlib import Path
from unittest.mock import AsyncMock, Mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.trainer import LayerBeats, RemoteSave
from agentic_rl.runtime import heartbeat


def test_one_micro_batch_beats_in_both_of_its_passes(monkeypatch):
    monkeypatch.setattr(heartbeat, "beat", beat := Mock(return_value=None))
    monkeypatch.setattr("agentic_rl.cluster.trainer._BACKWARD_BEAT_S", 0)
    with register_module_forward_hook(LayerBeats()):
        output = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))(torch.ones(2))
    assert beat.call_count == 3
    output.backward()
    assert beat.call_count == 6


def test_the_watchdog_sees_a_write_only_once_the_run_waits_for_it(monkeypatch):
    monkeypatch.setattr("agentic_rl.cluster.trainer._SAVE_POLL_S", 0)
    rank = Actor("trainer", Mock())
    rank.handle.is_writing.remote = AsyncMock(side_effect=[True, True, False])
    rank.handle.end_save.remote = AsyncMock(return_value=None)
    save = RemoteSave(WorkerGroup([rank]), Path("policy"))
    asyncio.run(save.wait_quietly())
    assert (rank.handle.is_writing.remote.call_count, rank.calls, rank.answers) == (3, 0, 0)
    asyncio.run(save.finish())
    assert rank.calls == 1


def test_a_poll_that_is_under_way_is_never_cancelled(monkeypatch):
    monkeypatch.setattr("ray.cancel", cancel := Mock())

    async def scenario():
        rank, answer = Actor("trainer", Mock()), asyncio.Future()
        rank.handle.is_writing.remote.return_value = answer
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(RemoteSave(WorkerGroup([rank]), Path()).wait_quietly(), 0.05)
        assert not answer.cancelled()
        cancel.assert_not_called()

    asyncio.run(scenario())
