"""A Megatron model that also learns, with Megatron's distributed optimizer."""

import json
import math
from collections import defaultdict
from pathlib import Path

import torch
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from agentic_rl.core.batch import Batch
from agentic_rl.core.errors import UserError
from agentic_rl.core.model import Loss, Pass
from agentic_rl.trainers.megatron.model import MegatronModel
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings
from agentic_rl.weights.hf_folder import write_weights

_MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM_FILE = "adam.json"


class MegatronTrainer(MegatronModel):
    def __init__(self, folder: Path, settings: ComputeSettings, adam: AdamSettings) -> None:
        super().__init__(folder, settings)
        self._max_grad_norm = adam.max_grad_norm
        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
        self._ddp = DistributedDataParallel(self._gpt.config, ddp_config, self._gpt)
        self._optimizer = get_megatron_optimizer(_optimizer_config(settings, adam), [self._ddp])
        self._adam = self._optimizer.optimizer
        _prepare_adam(self._adam)

    def forward_backward(self, batch: Batch, loss: Loss) -> Pass:
        self._ddp.zero_grad_buffer()
        self._optimizer.zero_grad()
        result = self._run_schedule(self._ddp, batch, loss)
        finalize_model_grads([self._ddp])
        return result

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """The stages of Megatron's own `step`, which would apply a gradient that is not finite."""
        self._optimizer.prepare_grads()
        norm = float(self._optimizer.get_grad_norm())
        if not math.isfinite(norm):
            raise UserError(
                f"the gradient's norm is {norm}, so it was not applied. "
                "Check the scale of the rewards, or lower trainer.lr"
            )
        if self._max_grad_norm and norm > self._max_grad_norm:
            self._ddp.scale_gradients(self._max_grad_norm / (norm + 1e-6))
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step_with_ready_grads()
        return norm

    def save(self, folder: Path) -> None:
        """Under Hugging Face's names and in float32, whatever the layout and the precision."""
        for kind, tensors in self._optimizer_tensors().items():
            write_weights(self._as_hf(tensors), folder / kind)
        updates = int(next(iter(self._adam.state.values()))["step"])
        (folder / _ADAM_FILE).write_text(json.dumps({"updates": updates}))

    def load(self, folder: Path) -> None:
        for kind, tensors in self._optimizer_tensors().items():
            self._read_into(tensors, folder / kind)
        self._read_into(dict(self._gpt.named_parameters()), folder / "weights")
        updates = json.loads((folder / _ADAM_FILE).read_bytes())["updates"]
        for state in self._adam.state.values():
            state["step"].fill_(updates)

    def _optimizer_tensors(self) -> dict[str, dict[str, Tensor]]:
        """Views of the master weights and Adam's moments, shaped and named as the parameters."""
        views: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in self._gpt.named_parameters():
            group, index = self._optimizer.chained_optimizers[0].model_param_group_index_map[
                parameter
            ]
            master = self._adam.param_groups[group]["params"][index]
            views["weights"][name] = master.detach().view_as(parameter)
            for moment in _MOMENTS:
                views[moment][name] = self._adam.state[master][moment].view_as(parameter)
        return views


def _prepare_adam(adam: torch.optim.Optimizer) -> None:
    for group in adam.param_groups:
        group["fused"] = True  # Megatron leaves torch's AdamW on its slowest implementation
        group["weight_decay"] *= group["wd_mult"]  # spares norms and biases, as its scheduler would
        for master in group["params"]:
            # Torch would wait for the first step, but a checkpoint is loaded before it.
            adam.state[master] = {moment: torch.zeros_like(master) for moment in _MOMENTS}
            adam.state[master]["step"] = master.new_zeros(())


def _optimizer_config(settings: ComputeSettings, adam: AdamSettings) -> OptimizerConfig:
    return OptimizerConfig(
        lr=0.0,  # each step brings its own
        adam_beta1=adam.betas[0],
        adam_beta2=adam.betas[1],
        adam_eps=adam.eps,
        weight_decay=adam.weight_decay,
        bf16=settings.dtype == torch.bfloat16,
        params_dtype=settings.dtype,
        use_distributed_optimizer=True,
    )
