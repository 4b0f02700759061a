"""A footprint, in words."""

from agentic_rl.cli.plan.footprint import Footprint
from agentic_rl.cli.plan.hardware import GIB


def describe_footprint(footprint: Footprint) -> str:
    hardware, stages, tokens = footprint.hardware, footprint.stages, footprint.episode_tokens
    where = "machine" if hardware.is_one_memory else "device"
    lines = [
        f"\nGiB on the fullest device, if episodes have {tokens:,} tokens. "
        f"The {where} has {hardware.device_bytes / GIB:.4g}.",
        f"{'':<11}{'trainer':>9}{'sampler':>9}{where:>9}",
    ]
    for name, phase in footprint.phases.items():
        sizes = (phase.trainer, phase.sampler, phase.total)
        lines.append(f"{name:<11}" + "".join(f"{size / GIB:>9.1f}" for size in sizes))
    largest = max(stage.micro_batch_tokens for stage in stages)
    recomputes = "with" if any(stage.recompute for stage in stages) else "without"
    rows = {
        "training": f"micro-batches of up to {largest:,} tokens, {recomputes} recomputation",
        "sharing": f"the trainer computes {footprint.repetition:.2f}x the prefix forest's tokens",
        "cache": _cache(footprint.sampler.cache_tokens, tokens),
        "host": f"{footprint.host_bytes / GIB:,.1f} GiB of tensors on a node",
        "checkpoint": f"{stages[0].checkpoint_bytes / GIB:,.1f} GiB",
    }
    if hardware.is_one_memory:
        del rows["host"]
    return "\n".join([*lines, "", *(f"{name:<11}{text}" for name, text in rows.items()), ""])


def _cache(tokens: int | None, episode_tokens: int) -> str:
    if tokens is None:
        return "not estimated for this kind of model"
    return f"{tokens:,} tokens on each replica, or {tokens // episode_tokens:,} whole episode(s)"
