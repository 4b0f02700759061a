import asyncio
import errno
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from agentic_rl.core.model import Roles
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints, RunState, verified_state
from agentic_rl.runtime import checksums
from agentic_rl.weights import hf_folder
from tests.support.local import Awaited, make_trainer

SHARD = "policy/weights/model-00002.safetensors"


class Sharded:
    async def save(self, folder):
        tensors = [(name, torch.ones(256)) for name in "abc"]
        hf_folder.write_weights(tensors, folder / "weights", shard_bytes=1024, checksums=True)
        (folder / "adam.json").write_text('{"updates": 1}')


class FullDisk:
    async def save(self, folder):
        folder.mkdir(parents=True)
        raise OSError(errno.ENOSPC, "No space left on device")


def save(checkpoints, step, policy):
    asyncio.run(
        checkpoints.save(RunState(step, 4 * step, {"steps_done": step}), Roles({"policy": policy}))
    )


def test_the_old_checkpoint_goes_only_once_the_new_one_is_whole(tiny, tmp_path):
    checkpoints, policy = Checkpoints(tmp_path, keep=1), Awaited(make_trainer(tiny()))
    assert checkpoints.latest() is None
    save(checkpoints, 1, policy)
    (tmp_path / "checkpoints/.step_000007.partial").mkdir()  # as a killed save leaves it
    save(checkpoints, 2, policy)
    with pytest.raises(UserError, match=r"cannot write .*step_000003: No space"):
        save(checkpoints, 3, FullDisk())
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == ["step_000002"]
    assert checkpoints.latest() == RunState(2, 8, {"steps_done": 2})


def zero(file):
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[: size - size // 4] + bytes(size // 4))


def cut(file):
    file.write_bytes(file.read_bytes()[:-2])


def empty(file):
    file.write_bytes(b"")


def alter_a_digit(file):
    file.write_bytes(re.sub(rb"\d", b"7", file.read_bytes(), count=1))


def saved(folder, keep, *steps):
    checkpoints = Checkpoints(folder, keep)
    for step in steps:
        save(checkpoints, step, Sharded())
    return checkpoints


def names(folder):
    return sorted(entry.name for entry in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize("damage", [zero, cut, empty, alter_a_digit, Path.unlink])
@pytest.mark.parametrize("name", ["state.json", "checksums.json", "policy/adam.json", SHARD])
def test_a_damaged_checkpoint_falls_back_and_outlasts_no_sound_one(
    tmp_path, name, damage, warnings
):
    saved(tmp_path, 2, 2, 4)
    damage(tmp_path / "checkpoints/step_000004" / name)
    checkpoints = Checkpoints(tmp_path, keep=1)
    assert checkpoints.latest() == RunState(2, 8, {"steps_done": 2})
    assert names(tmp_path) == ["step_000002", "step_000004"]
    checkpoints.set_aside_after(2)
    assert ["step_000004 is damaged" in warning for warning in warnings] == [True]
    save(checkpoints, 3, Sharded())
    assert names(tmp_path) == ["step_000003", "step_000004.damaged"]
    save(checkpoints, 4, Sharded())
    assert names(tmp_path) == ["step_000004"]


def test_one_that_is_damaged_during_the_run_is_rotated_away_first(tmp_path):
    checkpoints = saved(tmp_path, 2, 1, 2)
    cut(tmp_path / "checkpoints/step_000002" / SHARD)
    save(checkpoints, 3, Sharded())
    assert names(tmp_path) == ["step_000001", "step_000003"]


def test_the_only_checkpoint_stays_if_the_new_one_does_not_read_back(tmp_path):
    class BadDisk(Sharded):
        async def save(self, folder):
            await super().save(folder)
            zero(folder.parent / SHARD)

    checkpoints = saved(tmp_path, 1, 1)
    with pytest.raises(UserError, match=r"cannot write .*step_000002: when it was read back"):
        save(checkpoints, 2, BadDisk())
    assert names(tmp_path) == ["step_000001"]


def test_with_no_sound_checkpoint_each_is_named_and_all_stay(tmp_path):
    saved(tmp_path, 2, 1, 2)
    zero(tmp_path / "checkpoints/step_000002" / SHARD)
    (tmp_path / "checkpoints/step_000001/state.json").unlink()
    with pytest.raises(UserError, match=r"(?s)every checkpoint.*its checksum.*state.json is miss"):
        Checkpoints(tmp_path, keep=1).latest()
    with pytest.raises(UserError, match="step_000002 is damaged"):
        verified_state(tmp_path / "checkpoints/step_000002", "policy/weights")
    assert names(tmp_path) == ["step_000001", "step_000002"]


def test_a_shard_is_hashed_once_as_it_is_saved_and_once_to_resume(tmp_path, monkeypatch):
    reads, real = Counter(), checksums.checksum

    def counted(file):
        reads[file.name] += 1
        return real(file)

    monkeypatch.setattr(checksums, "checksum", counted)
    monkeypatch.setattr(hf_folder, "checksum", counted)
    saved(tmp_path, 2, 1, 2, 3)
    assert reads[Path(SHARD).name] == 3
    assert Checkpoints(tmp_path, keep=2).latest() == Checkpoints(tmp_path, keep=2).latest()
    saved(tmp_path, 2, 4)
    assert reads[Path(SHARD).name] == 3 + 1 + 1


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    saved(tmp_path, 2, 1)
    (folder := tmp_path / "checkpoints/step_000002").mkdir()
    (folder / "state.json").write_text('{"format_version": 3}')
    with pytest.raises(UserError, match="has format 3"):
        Checkpoints(tmp_path, keep=1).latest()


@pytest.mark.parametrize("damage", [cut, empty, Path.unlink])
@pytest.mark.parametrize(
    "name", ["state.json", "policy/adam.json", "critic/exp_avg/model.safetensors"]
)
def test_format_1_falls_back_from_what_shows_without_checksums(tmp_path, name, damage, warnings):
    sound = Path(__file__).with_name("format_1") / "checkpoints/step_000002"
    shutil.copytree(sound, tmp_path / "checkpoints/step_000002")
    damage(shutil.copytree(sound, tmp_path / "checkpoints/step_000003") / name)
    checkpoints = Checkpoints(tmp_path, keep=2)
    checkpoints.set_aside_after(checkpoints.latest().step)
    assert [f"damaged ({name} is" in warning for warning in warnings] == [True]


def test_format_1_still_opens(tmp_path):
    """The fixture was written by two updates of PPO's two roles. Never write it again."""
    fixture = Path(__file__).with_name("format_1")
    model = fixture / "model"
    roles = Roles(
        {
            role: Awaited(make_trainer(model, critic=role == "critic"))
            for role in ("policy", "critic")
        }
    )
    old = Checkpoints(fixture, keep=1)
    assert old.latest() == RunState(2, 8, {"steps_done": 2})

    asyncio.run(old.load(old.latest(), roles))
    asyncio.run(Checkpoints(tmp_path, keep=1).save(old.latest(), roles))

    files = [file.relative_to(fixture) for file in fixture.glob("checkpoints/**/*.*")]
    assert len(files) == 9
    assert Checkpoints(tmp_path, keep=1).latest() == old.latest()
    for file in (file for file in files if file.name != "state.json"):
        assert (tmp_path / file).read_bytes() == (fixture / file).read_bytes(), file
