import resource
import threading
from types import SimpleNamespace

import pytest
import torch

from agentic_rl.trainers import saving
from agentic_rl.weights.pieces import open_tensors
from tests.support.batches import train
from tests.support.local import make_trainer

TRAINERS = {"megatron": {}, "on host": {"adam_on_host": True}, "hf": {"backend": "hf"}}


@pytest.mark.parametrize("then", ["step", "offload", "load"])
@pytest.mark.parametrize("kind", TRAINERS)
def test_training_goes_on_during_a_slow_write_and_cannot_change_it(
    tiny, tmp_path, monkeypatch, kind, then
):
    trainer = make_trainer(tiny("qwen2"), **TRAINERS[kind])
    trainer.save(tmp_path / "untrained")
    train(trainer, [0])
    trainer.save(tmp_path / "expected")
    disk, complete, write = threading.Event(), saving.Snapshot.complete, saving.write_pieces
    copying = threading.Event()  # as late as can be: only once the trainer waits for the copy
    monkeypatch.setattr(saving.Snapshot, "complete", lambda s: copying.wait(60) and complete(s))
    monkeypatch.setattr(saving, "write_pieces", lambda *a: disk.wait(60) and write(*a))
    monkeypatch.setattr(saving, "_FILE_BYTES", 2**16)

    part = trainer.begin_save(tmp_path / "found")
    copied = trainer._copied
    trainer.model._copied = SimpleNamespace(wait=lambda: copying.set() or copied.wait())
    if then == "offload":
        trainer.offload(keep_weights=False)
        trainer.restore()
    if then == "load":
        trainer.load(tmp_path / "untrained")
    train(trainer, [1])
    assert not part.done()
    copying.set()
    disk.set()
    saving.finish_save(tmp_path / "found", [part.result()])

    assert saving.saved_updates(tmp_path / "found") == 1
    assert len(list(tmp_path.glob("found/weights/*.distcp"))) > 1
    for name in ("weights", "exp_avg", "exp_avg_sq"):
        found, expected = (dict(open_tensors(tmp_path / f / name)) for f in ("found", "expected"))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_failed_write_gives_the_systems_reason_and_the_rank(tiny, tmp_path):
    trainer, limits = make_trainer(tiny()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, limits[1]))
    try:
        error = trainer.begin_save(tmp_path).exception()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(error) == "File too large, on trainer rank 0"


def test_a_file_that_the_driver_cannot_see_fails_the_save(tiny, tmp_path):
    part = make_trainer(tiny()).begin_save(tmp_path).result()
    next(tmp_path.glob("exp_avg/*")).unlink()
    with pytest.raises(OSError, match=r"exp_avg/__0_0_0\.distcp did not arrive whole"):
        saving.finish_save(tmp_path, [part])
