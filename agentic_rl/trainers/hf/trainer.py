"""A transformers model that also learns."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.model import Loss
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.hf.model import HfModel, Teacher
from agentic_rl.trainers.hf.sharding import local, own_piece
from agentic_rl.trainers.ranks import MOMENTS, clipping_factor
from agentic_rl.trainers.saving import SavesInPieces, Snapshot, saved_updates
from agentic_rl.weights.pieces import Piece, open_tensors, read_pieces


class HfTrainer(HfModel, SavesInPieces):
    trains = True

    def __init__(self, folder: Path, settings: TrainerSettings, *, critic: bool = False) -> None:
        super().__init__(folder, settings, critic=critic)
        self._named: dict[str, Tensor] = {
            n.removeprefix("model."): p for n, p in self._scorer.named_parameters()
        }
        self._learning = [p for p in self._named.values() if p.requires_grad]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in self._learning if p.ndim > 1]},
            {"params": [p for p in self._learning if p.ndim <= 1], "weight_decay": 0.0},
        ]
        keys = settings.config
        self._adam = torch.optim.AdamW(
            groups, 0.0, keys.adam_betas, keys.adam_eps, keys.weight_decay, fused=True
        )
        # Torch would wait for the first step, but a checkpoint is loaded before it.
        for parameter in self._learning:
            moments = {moment: torch.zeros_like(parameter) for moment in MOMENTS}
            self._adam.state[parameter] = moments | {"step": torch.zeros((), device=self._device)}
            # Held from the start, it counts when free memory is measured. Adam would also skip a
            # parameter without one, where a zero moves it by its momentum.
            parameter.grad = torch.zeros_like(parameter)
        self._is_accumulating = False

    def forward_backward(
        self, share: Share, loss: Loss[Any], teacher: Teacher | None = None
    ) -> SharePass:
        self._begin_gradient()
        return self._run(share, loss, teacher)

    @torch.no_grad()
    def step(self, lr: float, denominator: float = 1.0) -> float:
        self._begin_gradient()
        self._is_accumulating = False
        gradients = self._gradients()
        square = torch.nn.utils.get_total_norm(gradients).square()
        dist.all_reduce(square)
        norm = float(square.sqrt()) / denominator
        if not math.isfinite(norm):
            return norm
        factor = clipping_factor(norm, self._settings.config.max_grad_norm) / denominator
        if factor != 1:
            for gradient in gradients:
                gradient.mul_(factor)
        for group in self._adam.param_groups:
            group["lr"] = lr
        self._wait_for_copy()
        self._adam.step()
        return norm

    def offload(self, *, keep_weights: bool) -> None:
        self._wait_for_copy()
        put_away = self._memory.move_to_host if self._is_accumulating else self._memory.discard
        put_away(self._gradients())
        states = self._adam.state.values()
        self._memory.move_to_host(local(state[moment]) for state in states for moment in MOMENTS)
        super().offload(keep_weights=keep_weights)

    def snapshot(self) -> Snapshot:
        """Returns this rank's state. With LoRA, the adapters take the weights' place."""
        state = {kind: self._pieces(tensors) for kind, tensors in self._state().items()}
        if "weights" in state and dist.get_rank() == 0:
            state["weights"] += [Piece.whole(name, buffer) for name, buffer in self._buffers()]
        return Snapshot(state, int(self._adam.state[self._learning[0]]["step"]))

    def load(self, folder: Path) -> None:
        self._wait_for_copy()
        for kind, tensors in self._state().items():
            files = open_tensors(folder / kind)
            held = tensors | dict(self._buffers() if kind == "weights" else ())
            files.require_shapes({name: tuple(tensor.shape) for name, tensor in held.items()})
            read_pieces(files, self._pieces(tensors))
        updates = saved_updates(folder)
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        self._freeze()

    def _pieces(self, tensors: dict[str, Tensor]) -> list[Piece]:
        pieces = (own_piece(name, tensor, self._memory) for name, tensor in tensors.items())
        return [piece for piece in pieces if piece.values.numel()]

    def _begin_gradient(self) -> None:
        if not self._is_accumulating:
            self._adam.zero_grad(set_to_none=False)
        self._is_accumulating = True

    def _gradients(self) -> list[Tensor]:
        return [local(p.grad) for p in self._learning if p.grad is not None]

    def _state(self) -> dict[str, dict[str, Tensor]]:
        learning: dict[str, Tensor] = {n: p for n, p in self._named.items() if p.requires_grad}
        moments = {k: {n: self._adam.state[p][k] for n, p in learning.items()} for k in MOMENTS}
        return moments | ({"adapters": learning} if self._lora else {"weights": {**self._named}})
