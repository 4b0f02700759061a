import pytest

from agentic_rl.app.layout import fit_layout
from agentic_rl.app.model_inputs import open_model
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import GIB, Hardware
from agentic_rl.cluster.layout import AvailableDevices
from agentic_rl.devices.selection import DEVICES
from tests.support.jobs import load_config, write_job
from tests.support.true_size import save_config

QWEN3_235B = {
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "moe_intermediate_size": 1536,
}


@pytest.mark.slow
def test_experts_are_spread_over_a_replica_and_the_rest_over_an_engine(tmp_path):
    job = write_job(tmp_path, save_config(tmp_path / "model", "qwen3-30b-a3b", **QWEN3_235B))
    config = load_config(job, ["rollout={backend: vllm, tensor_parallel: 4, expert_parallel: 16}"])
    model = open_model(config, is_plugin=False, downloads_weights=False)
    nodes = AvailableDevices(DEVICES["npu"], (8, 8))
    layout = fit_layout(config, model.architecture, nodes)

    memory = Estimator(model, {}, Hardware(nodes, 64 * GIB, False), 32768).sampler(config, layout)

    experts = 94 * 128 * 3 * 4096 * 1536
    assert memory.weights == pytest.approx(2 * (experts / 16 + (235.09e9 - experts) / 4), rel=1e-3)
    free = 0.8 * 64 * GIB - memory.weights - 5 * GIB  # for working, and for HCCL's buffers
    assert memory.cache_tokens == int(free / (94 * 2 * 128 * 2))  # one key-value head a device
    assert memory.asleep == 2 * GIB
