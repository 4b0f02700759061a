import json
import shutil

import pytest

from agentic_rl.cli.inputs import open_model
from agentic_rl.core.errors import UserError
from tests.support.jobs import load_config, write_job


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny(), tmp_path / "model")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def opened(folder, keys=(), downloads_weights=True):
    job = write_job(folder.parent, folder)
    config = load_config(job, [f"{key}={value}" for key, value in dict(keys).items()])
    return open_model(config, is_plugin=False, downloads_weights=downloads_weights)


def test_yarn_extends_the_context(folder):
    edit(folder / "config.json", rope_scaling={"type": "yarn", "factor": 4.0})
    assert opened(folder).context_tokens == 8192
    with pytest.raises(UserError, match="is 8193; the model allows 8192"):
        opened(folder, {"rollout.max_context_tokens": 8193})


def test_frequencies_that_follow_the_batch_are_not_reached(folder):
    edit(folder / "config.json", rope_scaling={"type": "dynamic", "factor": 4.0})
    assert opened(folder, {"trainer.backend": "hf"}).context_tokens == 2048
    with pytest.raises(UserError, match=r"past 2048 tokens.*rotary"):
        opened(folder, {"trainer.backend": "hf", "rollout.max_context_tokens": 2049})


def test_a_job_can_be_checked_without_weights_but_not_with_damaged_ones(folder):
    (folder / "model.safetensors").write_text("cut short")
    with pytest.raises(UserError, match="cannot be read as weights"):
        opened(folder, downloads_weights=False)
    (folder / "model.safetensors").unlink()
    assert opened(folder, downloads_weights=False).context_tokens == 2048
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        opened(folder)
