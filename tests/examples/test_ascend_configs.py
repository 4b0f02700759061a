import pytest

from agentic_rl.app.layout import fit_layout
from agentic_rl.app.model_inputs import open_model
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import Hardware, describe_footprint
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.config.unused import unused_keys
from agentic_rl.devices.selection import DEVICES
from tests.support.jobs import REPOSITORY, load_config
from tests.support.true_size import GIB, save_config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes", "data_parallel", "replicas"),
    [
        ("qwen2.5-7b", (8,), 4, 8),
        ("qwen2.5-32b", (8, 8), 1, 4),
        ("qwen3-30b-a3b", (8, 8), 8, 4),
    ],
)
def test_each_fits_its_model_and_nodes(tmp_path, name, nodes, data_parallel, replicas):
    overrides = [f"model.path={save_config(tmp_path, name)}"]
    config = load_config(REPOSITORY / f"configs/ascend/{name}.yaml", overrides)
    assert unused_keys(config, agent_is_plugin=False) == []
    config = config.with_values({"rollout.backend": "vllm"})
    model = open_model(config, is_plugin=False, downloads_weights=False)
    hardware = Hardware(AvailableDevices(DEVICES["npu"], nodes), 64 * GIB, is_here=False)
    layout = fit_layout(config, model.architecture, hardware.available)
    assert (layout.trainer.data, layout.replicas) == (data_parallel, replicas)
    estimator = Estimator(model, config.models, hardware, model.context_tokens)
    footprint = estimator.footprint(config, layout)
    print(describe_footprint(footprint))
    assert footprint.problem() is None
    assert footprint.repetition <= 1.3
