import asyncio
import errno
from pathlib import Path

import pytest

from agentic_rl.core.errors import UserError
from agentic_rl.core.model import Roles
from agentic_rl.loop.checkpoints import Checkpoints, RunState
from tests.support.local import Awaited, make_trainer


class FullDisk:
    async def save(self, folder):
        folder.mkdir(parents=True)
        raise OSError(errno.ENOSPC, "No space left on device")


def save(checkpoints, step, policy):
    asyncio.run(checkpoints.save(RunState(step, 4 * step, {"steps_done": step}), Roles(policy)))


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


@pytest.mark.parametrize(
    ("state", "message"), [('{"format_version": 3}', "has format 3"), ("{", "is damaged")]
)
def test_an_unreadable_checkpoint_is_refused(tmp_path, state, message):
    (folder := tmp_path / "checkpoints/step_000001").mkdir(parents=True)
    (folder / "state.json").write_text(state)
    with pytest.raises(UserError, match=message):
        Checkpoints(tmp_path, keep=1).latest()


def test_format_1_still_opens(tmp_path):
    """The fixture was written by two updates of PPO's two roles. Never write it again."""
    fixture = Path(__file__).with_name("format_1")
    model = fixture / "model"
    roles = Roles(Awaited(make_trainer(model)), critic=Awaited(make_trainer(model, critic=True)))
    old = Checkpoints(fixture, keep=1)
    assert old.latest() == RunState(2, 8, {"steps_done": 2})

    asyncio.run(old.load(old.latest(), roles))
    asyncio.run(Checkpoints(tmp_path, keep=1).save(old.latest(), roles))

    files = [file.relative_to(fixture) for file in fixture.glob("checkpoints/**/*.*")]
    assert len(files) == 9
    assert Checkpoints(tmp_path, keep=1).latest() == old.latest()
    for file in (file for file in files if file.name != "state.json"):
        assert (tmp_path / file).read_bytes() == (fixture / file).read_bytes(), file
