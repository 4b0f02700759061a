"""How many tokens a micro-batch may have when the user does not say."""

from transformers import PreTrainedConfig

from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.weights.architecture import expert_count

_ACTIVATION_SHARE = 1 / 8  # of the device's memory
_LEAST, _MOST = 256, 16384


def fitting_token_budget(
    config: PreTrainedConfig, settings: ComputeSettings, device_bytes: int
) -> int:
    if not settings.device.is_accelerator:
        device_bytes //= settings.parallelism.ranks
    fitting = device_bytes * _ACTIVATION_SHARE / activation_bytes_per_token(config, settings)
    return max(_LEAST, min(int(fitting), _MOST))


def activation_bytes_per_token(config: PreTrainedConfig, settings: ComputeSettings) -> float:
    """A pipeline does not lower it: its first stage holds a micro-batch for every stage."""
    width = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if expert_count(config):
        expert = getattr(config, "moe_intermediate_size", width)
        width = getattr(config, "num_experts_per_tok", 1) * (expert + config.hidden_size)
    layer = 9 * config.hidden_size + 3 * width  # what autograd keeps for a token, give or take
    layers = config.num_hidden_layers
    values = layer + layers * config.hidden_size if settings.recompute else layers * layer
    return values * settings.dtype.itemsize / settings.parallelism.tensor
