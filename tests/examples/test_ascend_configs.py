import pytest
from transformers import AutoConfig

from agentic_rl.cli.layout import fit_layout
from agentic_rl.cluster.layout import Supply
from agentic_rl.config.unused import unused_keys
from agentic_rl.devices.selection import DEVICES
from tests.support.jobs import REPOSITORY, load_config

NAMES = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
EXPERTS = {"num_experts": 128, "moe_intermediate_size": 768}


@pytest.mark.parametrize(
    ("name", "family", "sizes", "nodes", "data_parallel", "replicas"),
    [
        ("qwen2.5-7b", "qwen2", (28, 28, 4, 18944), (8,), 4, 8),
        ("qwen2.5-32b", "qwen2", (64, 40, 8, 27648), (8, 8), 1, 4),
        ("qwen3-30b-a3b", "qwen3_moe", (48, 32, 4, 6144), (8, 8), 8, 4),
    ],
)
def test_each_fits_its_model_and_nodes(name, family, sizes, nodes, data_parallel, replicas):
    config = load_config(REPOSITORY / f"configs/ascend/{name}.yaml", [])
    experts = EXPERTS if "moe" in family else {}
    model = AutoConfig.for_model(family, **dict(zip(NAMES, sizes, strict=True)), **experts)
    layout = fit_layout(config, model, Supply(DEVICES["npu"], nodes))
    assert (layout.trainer.data, layout.replicas) == (data_parallel, replicas)
    assert unused_keys(config, agent_is_plugin=False) == []
