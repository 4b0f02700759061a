"""What a gradient's norm decides."""

import math

from agentic_rl.core.errors import UserError


def clipping_factor(norm: float, most: float | None) -> float:
    if not math.isfinite(norm):
        raise UserError(
            f"the gradient's norm is {norm}, so it was not applied. "
            "Check the scale of the rewards, or lower trainer.lr"
        )
    return most / (norm + 1e-6) if most and norm > most else 1.0
