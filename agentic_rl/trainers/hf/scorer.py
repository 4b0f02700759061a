"""A transformers model, stopped at its head so that only action tokens get logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention

FOREST_ATTENTION = "agentic_rl_forest"
# From the predictors' hidden states, and their logits if the model's own head made them.
Finish = Callable[[Tensor, Tensor], tuple[Tensor, ...]]


class Scorer(nn.Module):
    """FSDP gathers the heads' weights only for a forward pass, so `finish` runs inside this one."""

    def __init__(self, model: Any, *, critic: bool) -> None:
        super().__init__()
        self.model = model
        if critic:
            width = model.get_output_embeddings().in_features
            self.score = nn.Linear(width, 1, bias=False)
            same_on_all_ranks = torch.Generator().manual_seed(0)
            nn.init.normal_(self.score.weight, std=1 / (width + 1), generator=same_on_all_ranks)

    def forward(
        self, inputs: dict[str, Any], predictors: Tensor, finish: Finish, *, wants_logits: bool
    ) -> tuple[Tensor, ...]:
        seen = []

        def select(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            seen.append(hidden := arguments[0].flatten(0, 1)[predictors])
            return (hidden if wants_logits else hidden[:0])[None]

        with self.model.get_output_embeddings().register_forward_pre_hook(select):
            logits = self.model(**inputs, use_cache=False).logits[0]
        return finish(seen[0], logits)


def attend_in_forest(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    segments: Segments,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return forest_attention(q, k, v, segments, scaling)[None], None


class Recomputation:
    """Recomputes layers while `is_on`. transformers' own needs training mode, and so dropout."""

    def __init__(self, layers: list[nn.Module]) -> None:
        self.is_on = False
        for layer in layers:
            layer.forward = partial(self._forward, layer.forward)

    def _forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on:
            return forward(*args, **kwargs)
        with_options = partial(forward, **kwargs)
        return checkpoint(with_options, *args, use_reentrant=False, preserve_rng_state=False)
