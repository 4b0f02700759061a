import torch
from torch import nn

from agentic_rl.devices.vllm_patches import keep_expert_biases_exact


def test_an_expert_bias_that_a_layer_has_rounded_loads_exactly():
    experts, parent = nn.Module(), nn.Module()
    experts.e_score_correction_bias = nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
    with keep_expert_biases_exact():
        parent.experts = experts
    parent.load_state_dict({"experts.e_score_correction_bias": torch.tensor([30.001])})
    assert experts.e_score_correction_bias == torch.tensor(30.001)
