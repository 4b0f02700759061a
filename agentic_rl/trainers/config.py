"""The config's `trainer` section, and the registry of trainers."""

from collections.abc import Iterator
from typing import Annotated, Literal

from agentic_rl.core.section import (
    IF_APART,
    NEEDS_TRAINER,
    Amount,
    Auto,
    BelowOne,
    Count,
    Positive,
    Registry,
    Resume,
    Section,
    Size,
    UnusedIf,
)

TRAINERS = Registry(
    "trainer.backend",
    {"megatron": "trainers.megatron.backend:Megatron", "hf": "trainers.hf.backend:Hf"},
)
_IF_NO_LORA = UnusedIf("trainer.lora_rank", None)


class TrainerConfig(Section):
    backend: Annotated[str, TRAINERS.annotation(), Resume.FIXED] = "megatron"
    lora_rank: Annotated[Size | None, Resume.FIXED, NEEDS_TRAINER] = None
    lora_alpha: Annotated[Size, Resume.FIXED, _IF_NO_LORA] = 32
    lora_targets: Annotated[tuple[str, ...], Resume.FIXED, _IF_NO_LORA] = ()
    lr: Amount = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: Annotated[Amount, UnusedIf("trainer.lr_schedule", "constant")] = 0.0
    warmup_steps: Count = 0
    weight_decay: Amount = 0.0
    adam_betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    max_grad_norm: Positive | None = 1.0
    micro_batch_tokens: Size | Auto = "auto"
    share_prefixes: bool = True
    replay_routes: Annotated[bool, UnusedIf("trainer.backend", "hf")] = True
    recompute: Annotated[bool | Auto, Resume.OPERATIONAL] = "auto"
    offload: Annotated[bool | Auto, IF_APART] = "auto"
    adam_on_host: Annotated[bool, Resume.OPERATIONAL] = False
    tensor_parallel: Annotated[Size, NEEDS_TRAINER] = 1
    sequence_parallel: Annotated[bool, UnusedIf("trainer.tensor_parallel", 1)] = True
    context_parallel: Annotated[Size, NEEDS_TRAINER] = 1
    pipeline_parallel: Annotated[Size, NEEDS_TRAINER] = 1
    virtual_pipeline_parallel: Size = 1
    expert_parallel: Annotated[Size, NEEDS_TRAINER] = 1

    def conflicts(self) -> Iterator[str]:
        if self.min_lr > self.lr:
            yield "trainer.min_lr is more than trainer.lr"
        if self.adam_on_host and self.backend == "hf":
            yield "trainer.adam_on_host needs trainer.backend: megatron"
