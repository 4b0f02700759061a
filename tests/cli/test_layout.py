import pytest

from agentic_rl.cli.layout import fit_layout
from agentic_rl.config.load import load_config
from agentic_rl.core.errors import UserError
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device
from agentic_rl.weights.architecture import read_architecture
from tests.support.jobs import write_job


@pytest.fixture
def fit(tiny, tmp_path, monkeypatch):
    def fit(overrides, gpus=None, family="llama"):
        monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
        config = load_config(write_job(tmp_path, tiny(family)), overrides.split())
        device = Device("cuda" if gpus else "cpu")
        return fit_layout(config, read_architecture(tiny(family)), device)

    return fit


def test_spare_devices_go_to_data_parallelism(fit):
    assert fit("") == Parallelism()
    assert fit("trainer.pipeline_parallel=2 cluster.devices=6") == Parallelism(pipeline=2, data=3)
    assert fit("trainer.tensor_parallel=2", gpus=8) == Parallelism(2, data=4, sequence=True)
    assert fit("trainer.expert_parallel=2", family="qwen3-moe") == Parallelism(data=2, expert=2)


@pytest.mark.parametrize(
    ("overrides", "gpus", "message"),
    [
        ("cluster.devices=4", 2, "is 4, but this machine has 2"),
        ("trainer.tensor_parallel=2", 1, "needs a multiple of 2 devices.*and has 1"),
        ("cluster.placement=disaggregated", 1, "and has 0 beside the sampler"),
        ("trainer.tensor_parallel=4", None, "does not divide the model's 2 key-value heads"),
        ("trainer.pipeline_parallel=3", None, "does not divide the model's 2 layers"),
        ("trainer.expert_parallel=2", None, "does not divide the model's 1 expert"),
        ("trainer.virtual_pipeline_parallel=2", None, "needs trainer.pipeline_parallel"),
    ],
)
def test_a_layout_that_cannot_fit_is_refused(fit, overrides, gpus, message):
    with pytest.raises(UserError, match=message):
        fit(overrides, gpus)
