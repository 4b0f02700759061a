"""Whether a model's heads, layers and experts can be split as a layout would split them."""

from transformers import PreTrainedConfig

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count, feed_forward_width
from agentic_rl.models.mcore_layout import tensor_split_sizes


def check_splits(trainer: Parallelism, replica_size: int, model: PreTrainedConfig) -> None:
    for key, parts, size, what in _splits(trainer, replica_size, model):
        if size % parts:
            raise UserError(f"{key} is {parts}, which does not divide the model's {size} {what}")
    if (runs := trainer.pipeline * trainer.virtual_pipeline) > model.num_hidden_layers:
        raise UserError(
            f"trainer.pipeline_parallel x virtual_pipeline_parallel is {runs}, which is more than "
            f"the model's {model.num_hidden_layers} layers"
        )
    if trainer.virtual_pipeline > 1 and trainer.pipeline == 1:
        raise UserError("trainer.virtual_pipeline_parallel needs trainer.pipeline_parallel above 1")
    if expert_count(model) and trainer.tensor > 1 and not trainer.sequence:
        raise UserError("with experts, trainer.tensor_parallel needs trainer.sequence_parallel")


def _splits(
    trainer: Parallelism, sampler: int, model: PreTrainedConfig
) -> list[tuple[str, int, int, str]]:
    """A key, its value, and the count and name of what it must divide."""
    key_heads = model.num_key_value_heads
    heads, in_attention = model.num_attention_heads, "trainer.tensor_parallel x context_parallel"
    splits = [
        (in_attention, trainer.tensor * trainer.context, heads, "attention heads"),
        ("trainer.expert_parallel", trainer.expert, expert_count(model) or 1, "expert(s)"),
        ("rollout.tensor_parallel", sampler, heads, "attention heads"),
        ("rollout.tensor_parallel", sampler, feed_forward_width(model), "feed-forward channels"),
    ]
    for key, ranks in (("trainer", trainer.tensor), ("rollout", sampler)):
        if ranks % key_heads:  # at a multiple of them, several devices share each
            splits.append((f"{key}.tensor_parallel", ranks, key_heads, "key-value heads"))
    for size, what in tensor_split_sizes(model):
        splits.append(("trainer.tensor_parallel", trainer.tensor, size, what))
    return splits
