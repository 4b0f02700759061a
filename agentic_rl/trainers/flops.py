"""The arithmetic that a pass over a batch needs. What is computed twice counts once."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agentic_rl.batching.micro_batches import SortedRows
from agentic_rl.core.batch import Batch
from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.weights.architecture import can_branch, expert_count, read_config
from agentic_rl.weights.hf_folder import WeightFiles

_NOT_LAYERS = ("embed", "lm_head", "wte", "wpe", "vis", "connector", "mtp.")


@dataclass(frozen=True)
class Flops:
    """In multiplications: for a token, for a query and a key, and for a predicted token."""

    layers: float
    attention: int
    head: int
    min_shared: int | None
    has_frozen_weights: bool

    @classmethod
    def of(cls, folder: Path, settings: ComputeSettings, *, critic: bool = False) -> "Flops":
        whole = read_config(folder)
        config, layers, attention = whole.get_text_config(), 0.0, 0
        used = config.num_experts_per_tok / expert_count(config) if expert_count(config) else 1
        for name, shape in WeightFiles(folder).shapes().items():
            if len(shape) > 1 and not any(word in name for word in _NOT_LAYERS):
                layers += np.prod(shape) * (used if ".experts." in name else 1)
            if name.endswith("self_attn.o_proj.weight") and "vis" not in name:
                attention += 2 * shape[1]
        head = config.hidden_size * (1 if critic else config.vocab_size)
        min_shared = settings.min_shared_tokens if can_branch(whole) else None
        return cls(float(layers), attention, head, min_shared, bool(settings.lora))

    def of_pass(self, batch: Batch, *, trains: bool) -> float:
        rows = SortedRows.of(batch, self.min_shared)
        ends, starts = np.array(rows.lengths, float), np.array(rows.shared, float)
        pairs = (ends * (ends + 1) - starts * (starts + 1)).sum() / 2
        products = self.layers * rows.tokens + self.head * len(batch.columns.episode)
        # A backward pass repeats a product for each of its two factors that needs a gradient.
        forward = products + self.attention * pairs
        backward = 2 * forward - self.has_frozen_weights * products
        return float(2 * (forward + trains * backward))
