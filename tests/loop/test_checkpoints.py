import asyncio
import errno
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch

from agentic_rl.core.model import Roles, StoredInBackground
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.loop.checkpoints import Checkpoints, RunState, verified_state
from agentic_rl.runtime import checksums
from agentic_rl.weights import hf_folder
from agentic_rl.weights.pieces import open_tensors
from tests.support.local import Awaited, make_trainer

SHARD = "policy/weights/model-00002.safetensors"


class Sharded:
    async def save(self, folder):
        tensors = [(name, torch.ones(256)) for name in "abc"]
        hf_folder.write_weights(tensors, folder / "weights", shard_bytes=1024)
        checksums.write_checksums(folder, {})
        (folder / "adam.json").write_text('{"updates": 1}')


class FullDisk:
    async def save(self, folder):
        folder.mkdir(parents=True)
        raise OSError(errno.ENOSPC, "No space left on device")


async def save_and_wait(checkpoints, state, roles):
    await checkpoints.begin_save(state, roles)
    await checkpoints.wait()


def save(checkpoints, step, policy):
    state = RunState(step, 4 * step, {"steps_done": step})
    asyncio.run(save_and_wait(checkpoints, state, Roles({"policy": policy})))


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
    saved(tmp_path, 2, 1, 2, 3)
    assert reads[Path(SHARD).name] == 3
    assert Checkpoints(tmp_path, keep=2).latest() == Checkpoints(tmp_path, keep=2).latest()
    saved(tmp_path, 2, 4)
    assert reads[Path(SHARD).name] == 3 + 1 + 1


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    saved(tmp_path, 2, 1)
    (folder := tmp_path / "checkpoints/step_000002").mkdir()
    (folder / "state.json").write_text('{"format_version": 4}')
    with pytest.raises(UserError, match="has format 4"):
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


@pytest.mark.parametrize("version", [1, 2])
def test_older_formats_still_open(tmp_path, version):
    """The fixture was written by two updates of PPO's two roles. Never write it again."""
    fixture = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "old")
    step = "checkpoints/step_000002"
    if version == 2:  # which only added the checksums
        state = fixture / step / "state.json"
        state.write_text(json.dumps(json.loads(state.read_text()) | {"format_version": 2}))
        checksums.write_checksums(fixture / step, {})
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
    asyncio.run(save_and_wait(Checkpoints(tmp_path, keep=1), old.latest(), roles))

    assert Checkpoints(tmp_path, keep=1).latest() == old.latest()
    parts = [part.relative_to(fixture) for part in (fixture / step).glob("*/*")]
    assert len(parts) == 8
    for part in parts:
        if part.name == "adam.json":
            assert (tmp_path / part).read_bytes() == (fixture / part).read_bytes()
        else:
            both = (dict(open_tensors(root / part)) for root in (tmp_path, fixture))
            torch.testing.assert_close(*both, atol=0, rtol=0)


class InBackground(Sharded, StoredInBackground):
    def __init__(self, error=None):
        self.is_written, self.error = asyncio.Event(), error

    async def begin_save(self, folder):
        await self.save(folder)
        return self

    async def wait_quietly(self):
        await self.is_written.wait()

    async def finish(self):
        if self.error:
            raise self.error


def test_a_checkpoint_appears_by_itself_once_every_role_is_written(tmp_path):
    async def scenario():
        checkpoints, state = Checkpoints(tmp_path, keep=1), RunState(1, [4], {})
        roles = Roles({"policy": InBackground(), "critic": InBackground()})
        await checkpoints.begin_save(state, roles)
        state.groups_taken.append("the next step's")
        roles["policy"].is_written.set()
        await asyncio.sleep(0.05)
        assert checkpoints.latest() is None
        roles["critic"].is_written.set()
        await asyncio.wait_for(checkpoints._saving, 60)
        assert checkpoints.latest() == RunState(1, [4], {})

    asyncio.run(scenario())


def test_a_death_during_a_write_leaves_the_last_checkpoint(tmp_path):
    checkpoints = saved(tmp_path, 1, 1)
    with pytest.raises(ProcessDiedError):
        save(checkpoints, 2, InBackground(ProcessDiedError("trainer", "killed")))
    assert checkpoints.latest().step == 1
    save(checkpoints, 3, InBackground())
    assert names(tmp_path) == ["step_000003"]
