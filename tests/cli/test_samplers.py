import pytest

from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device
from tests.support.jobs import load_config, write_job


@pytest.fixture
def choose(tiny, tmp_path, monkeypatch):
    def choose(device, installed, *overrides):
        monkeypatch.setattr("agentic_rl.cli.samplers.installed_version", lambda: installed)
        config, warnings = load_config(write_job(tmp_path, tiny()), overrides), []
        return with_backend_chosen(
            config, Device(device), warnings.append
        ).rollout.backend, warnings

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
