import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.cluster.trainer import LayerBeats, RemoteSave
from agentic_rl.runtime import heartbeat
from agentic_rl.trainers.saving import REPORTS
from tests.support.local import make_trainer


def test_one_micro_batch_beats_in_both_of_its_passes(monkeypatch):
    monkeypatch.setattr(heartbeat, "beat", beat := Mock(return_value=None))
    monkeypatch.setattr("agentic_rl.cluster.trainer._BACKWARD_BEAT_S", 0)
    with register_module_forward_hook(LayerBeats()):
        output = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))(torch.ones(2))
    assert beat.call_count == 3
    output.backward()
    assert beat.call_count == 6


@pytest.mark.parametrize("has_room", [True, False])
def test_a_save_is_finished_while_the_ranks_are_stuck(tiny, tmp_path, monkeypatch, has_room):
    monkeypatch.setattr("agentic_rl.trainers.saving.free_memory_bytes", lambda: has_room * 2**40)
    trainer, stuck = make_trainer(tiny()), Actor("trainer", None, calls=1)
    writing = trainer.begin_save(tmp_path)
    assert has_room or writing.done()
    asyncio.run(RemoteSave(WorkerGroup([stuck]), "policy", tmp_path).finish())
    other = make_trainer(tiny(seed=1))
    other.load(tmp_path)
    torch.testing.assert_close(dict(other.weights()), dict(trainer.weights()), rtol=0, atol=0)
    assert not (tmp_path / REPORTS).exists()


def test_the_watchdog_sees_a_write_only_once_the_run_waits_for_it(tmp_path):
    rank = Actor("trainer", Mock())
    rank.handle.end_save.remote = AsyncMock(return_value=OSError("full"))
    save = RemoteSave(WorkerGroup([rank]), "policy", tmp_path)
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(save.wait_quietly(), 0.05))
    assert rank.calls == 0
    with pytest.raises(OSError, match="full"):
        asyncio.run(save.finish())
    assert rank.calls == 1
