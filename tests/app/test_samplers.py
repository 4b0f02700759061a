import pytest
import torch

from agentic_rl.app.samplers import sampler_settings, with_backend_chosen
from agentic_rl.cluster.layout import Layout
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from tests.support.jobs import load_config, write_job


@pytest.fixture
def choose(tiny, tmp_path, monkeypatch, warnings):
    def choose(device, installed, *overrides):
        monkeypatch.setattr("agentic_rl.devices.packages.installed_version", lambda _: installed)
        config = load_config(write_job(tmp_path, tiny()), overrides)
        return with_backend_chosen(config, DEVICES[device]).rollout.backend, warnings

    return choose


def test_auto_is_vllm_on_an_accelerator_that_has_it(choose):
    assert choose("cuda", "0.23.0") == ("vllm", [])
    assert choose("cpu", "0.23.0") == ("embedded", [])
    backend, [warning] = choose("cuda", None)
    assert backend == "embedded"
    assert "install.sh vllm" in warning


@pytest.mark.parametrize(("installed", "message"), [(None, "install.sh"), ("0.9.1", "0.9.1 is")])
def test_a_missing_or_other_vllm_is_refused(choose, installed, message):
    with pytest.raises(UserError, match=message):
        choose("cpu", installed, "rollout.backend=vllm")


@pytest.mark.parametrize(("kind", "level"), [("npu", 1), ("cuda", 2)])
def test_the_default_sleep_level(tiny, tmp_path, kind, level):
    config = load_config(write_job(tmp_path, tiny()), ["rollout.backend=vllm"])
    settings = sampler_settings(
        config, Layout(DEVICES[kind], Parallelism()), torch.bfloat16, 64, TemplateChoice()
    )
    assert settings.sleep_level == level
