"""The config's `critic` and `correction` sections."""

from collections.abc import Iterator
from typing import Annotated, Literal

from agentic_rl.core.section import Amount, Count, Fraction, Positive, Section, Size, UnusedIf

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]
_IF_UNCORRECTED = UnusedIf("correction_mode", "none", because="correction.mode is none")
_IF_NO_VETO = UnusedIf("correction.veto", "none")


class CriticConfig(Section):
    marks = (UnusedIf("has_critic", False, because="{c.algorithm.name} has no critic"),)

    lr: Amount = 1e-5
    warmup_steps: Count = 0
    gae_lambda: Fraction = 1.0
    value_clip: Positive = 0.2
    updates_per_batch: Size = 8
    epochs_per_batch: Size = 2


class CorrectionConfig(Section):
    mode: Literal["auto", "none", "truncate", "mask"] = "auto"
    bfloat16: bool = True  # false in a run that began before `auto` covered it
    level: Annotated[Literal["token", "sequence", "geometric"], _IF_UNCORRECTED] = "token"
    low: Annotated[Amount, _IF_UNCORRECTED] = 0.0
    high: Annotated[Positive, _IF_UNCORRECTED] = 2.0
    veto: Literal["none", "max", "geometric", "kl3"] = "none"
    veto_low: Annotated[Amount, UnusedIf("correction.veto", "none", "kl3")] = 0.0
    veto_high: Annotated[Positive | None, _IF_NO_VETO] = None
    veto_negative_only: Annotated[bool, _IF_NO_VETO] = False

    def conflicts(self) -> Iterator[str]:
        if self.low >= self.high:
            yield "correction.low is not below correction.high"
        if self.veto != "none" and (self.veto_high or 0) <= self.veto_low:
            yield "correction.veto needs a correction.veto_high above correction.veto_low"
