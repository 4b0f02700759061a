import pytest
import torch

from agentic_rl.app.setup import set_up, with_sampler_chosen
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.config.load import load_job
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.config import RolloutConfig
from tests.support.jobs import load_config, write_job


@pytest.fixture
def choose(tiny, tmp_path, monkeypatch, warnings):
    def choose(device, installed, *overrides):
        monkeypatch.setattr("agentic_rl.devices.packages.installed_version", lambda _: installed)
        config = load_config(write_job(tmp_path, tiny()), overrides)
        return with_sampler_chosen(config, DEVICES[device]).rollout.backend, warnings

    return choose


def test_auto_is_vllm_on_an_accelerator_that_has_it(choose):
    assert choose("cuda", "0.23.0") == ("vllm", [])
    assert choose("cpu", "0.23.0") == ("embedded", [])
    backend, [warning] = choose("cuda", None)
    assert backend == "embedded"
    assert "pip install vllm==0.23.0" in warning


@pytest.mark.parametrize(("installed", "message"), [(None, "pip install"), ("0.9.1", "0.9.1 is")])
def test_a_missing_or_other_vllm_is_refused(choose, installed, message):
    with pytest.raises(UserError, match=message):
        choose("cpu", installed, "rollout.backend=vllm")


@pytest.mark.parametrize(("kind", "level"), [("npu", 1), ("cuda", 2)])
def test_the_default_sleep_level(kind, level):
    settings = SamplerSettings(RolloutConfig(backend="vllm"), DEVICES[kind], torch.bfloat16, 64)
    assert settings.backend.sleep_level == level


@pytest.mark.parametrize(
    ("kind", "free", "mode"), [("npu", (1,), "truncate"), ("cpu", None, "none")]
)
def test_the_device_that_is_found_decides_the_correction(tiny, tmp_path, kind, free, mode):
    job = load_job(write_job(tmp_path, tiny()), ["cluster.device=auto"])
    setup = set_up(job, AvailableDevices(DEVICES[kind], free), is_here=False)
    assert (setup.stages[0].config.correction_mode, setup.config.model.dtype) == (mode, "auto")
