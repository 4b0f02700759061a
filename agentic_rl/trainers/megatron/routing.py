"""Routing replay: each token gets the experts that the sampler gave it (arXiv 2510.11370).

Megatron's `RouterReplay` needs a route for every token, and must be told which passes recompute
and in what order. So we use only its place in the router, and routes arrive with each layer's call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.family import ModelFamily
from agentic_rl.models.stages import layers_by_stage


def routed_layers(family: ModelFamily, parallelism: Parallelism) -> tuple[tuple[int, ...], ...]:
    """Returns each pipeline stage's layers that have experts, counted from the model's first."""
    stages, dense = (
        layers_by_stage(family.config.num_hidden_layers, parallelism),
        family.dense_layers,
    )
    return tuple(tuple(layer - dense for layer in own if layer >= dense) for own in stages)


class Replay:
    """Makes one layer's router replay this column of a micro-batch's routes."""

    def __init__(self, layer: Any, column: int) -> None:
        self._column = column
        self._due: tuple[Tensor, Tensor] | None = None
        layer.mlp.router.router_replay = self
        layer.register_forward_pre_hook(self._receive, with_kwargs=True)
        layer.register_forward_hook(self._require_use)

    def get_replay_topk(
        self,
        scores: Tensor,
        topk: int,
        num_groups: int | None,
        group_topk: int | None,
        own_choice: Callable[..., tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor]:
        """Megatron calls this for its top-k. The scores stay the router's, with their gradient."""
        if not self._due:
            return own_choice(scores, topk, num_groups, group_topk)
        (given, is_known), self._due = self._due, None
        _, own = own_choice(scores.detach(), topk, num_groups, group_topk)
        chosen = torch.where(is_known[:, None], given.long(), own)
        return scores.gather(1, chosen), chosen

    def _receive(self, _: nn.Module, __: object, arguments: dict[str, Any]) -> None:
        routes = arguments["packed_seq_params"].routes
        self._due = routes and (routes.experts[:, self._column], routes.is_known)

    def _require_use(self, *_: object) -> None:
        if self._due:
            raise RuntimeError(
                "Megatron's router ignored the sampler's routes, so another library has replaced "
                "it; set trainer.replay_routes: false"
            )
