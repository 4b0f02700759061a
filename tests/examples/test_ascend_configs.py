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


def sized(folder, name, nodes):
    overrides = [f"model.path={save_config(folder, name)}"]
    config = load_config(REPOSITORY / f"configs/ascend/{name}.yaml", overrides)
    assert unused_keys(config, agent_is_plugin=False) == []
    config = config.with_values({"rollout.backend": "vllm"})
    model = open_model(config, is_plugin=False, downloads_weights=False)
    hardware = Hardware(AvailableDevices(DEVICES["npu"], nodes), 64 * GIB, is_here=False)
    layout = fit_layout(config, model.architecture, hardware.available)
    return config, layout, Estimator(model, config.models, hardware, model.context_tokens)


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
    config, layout, estimator = sized(tmp_path, name, nodes)
    assert (layout.trainer.data, layout.replicas) == (data_parallel, replicas)
    footprint = estimator.footprint(config, layout)
    print(describe_footprint(footprint))
    assert footprint.problem() is None
    assert footprint.repetition <= 1.3
    assert 0.9 < estimator.least_host_bytes(config, layout) / footprint.host_bytes("rollout") <= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "nodes", "replicas"), [("qwen3-235b-a22b", 16, 8), ("deepseek-v3", 32, 4)]
)
def test_the_largest_are_within_their_bounds(tmp_path, name, nodes, replicas):
    """Their dry runs take too long for every test run."""
    config, layout, estimator = sized(tmp_path, name, (8,) * nodes)
    assert (layout.replicas, estimator.episode_tokens) == (replicas, 32768)
    assert estimator.sampler(config, layout).cache_tokens >= 8 * 32768
    assert estimator.least_bytes(config, layout) < 0.75 * estimator.room_bytes(config, layout)
    assert estimator.least_repetition(config, layout) <= 1.3
