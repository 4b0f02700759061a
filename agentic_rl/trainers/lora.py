"""What LoRA means in every trainer: which layers get adapters."""

from collections.abc import Sequence

from agentic_rl.errors import UserError


def targets_among(linear: Sequence[str], wanted: tuple[str, ...]) -> list[str]:
    """Returns the linear layers whose names end as `trainer.lora_targets` asks, or else all."""
    kinds = sorted({name.rpartition(".")[2] for name in linear})
    if unknown := set(wanted or kinds or ["linear layer"]).difference(kinds):
        raise UserError(f"trainer.lora_targets: the model has no {min(unknown)}; it has {kinds}")
    return [name for name in linear if name.rpartition(".")[2] in (wanted or kinds)]
