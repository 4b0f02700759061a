"""A Megatron model that scores batches."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from agentic_rl.batching.micro_batches import MicroBatch, split
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.errors import UserError
from agentic_rl.core.model import Loss, Pass, TokenOutputs, total_loss
from agentic_rl.trainers.head import token_outputs
from agentic_rl.trainers.megatron.gpt import ForestGPT
from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.weights.architecture import read_architecture
from agentic_rl.weights.buckets import NamedTensors
from agentic_rl.weights.hf_folder import WeightFiles, write_model_files, write_weights
from agentic_rl.weights.mcore_names import McoreLayout, hf_names

_ACTIVATION_SHARE = 1 / 8  # of the device's memory, when no token budget is given
_AUTO_BUDGET_RANGE = (256, 16384)


class MegatronModel:
    def __init__(self, folder: Path, settings: ComputeSettings) -> None:
        hf_config = read_architecture(folder)
        self._source = folder
        self._settings = settings
        self._layout = McoreLayout(hf_config)
        self._gpt = ForestGPT(hf_config, settings.dtype).to(settings.device.torch_device)
        self._token_budget = settings.micro_batch_tokens or self._fitting_token_budget()
        self._read_into(dict(self._gpt.named_parameters()), folder)

    @torch.no_grad()
    def score(self, batch: Batch) -> Pass:
        return self._run_schedule(self._gpt, batch, loss=None)

    def weights(self) -> NamedTensors:
        """Every parameter once, under its Hugging Face name."""
        return self._as_hf({name: p.detach() for name, p in self._gpt.named_parameters()})

    def export(self, folder: Path) -> None:
        write_weights(self.weights(), folder)
        write_model_files(self._source, folder, self._settings.dtype)

    def _as_hf(self, tensors: dict[str, Tensor]) -> NamedTensors:
        for name, tensor in tensors.items():
            yield from self._layout.to_hf(name, tensor)

    @torch.no_grad()
    def _read_into(self, tensors: dict[str, Tensor], folder: Path) -> None:
        files = WeightFiles(folder)
        files.require_exactly({part for name in tensors for part in hf_names(name)})
        for name, tensor in tensors.items():
            stored = self._layout.from_hf(name, files)
            if stored.shape != tensor.shape:
                raise UserError(
                    f"{folder}: {' + '.join(hf_names(name))} has shape {list(stored.shape)}, "
                    f"but config.json implies {list(tensor.shape)}"
                )
            tensor.copy_(stored)

    def _run_schedule(self, module: nn.Module, batch: Batch, loss: Loss | None) -> Pass:
        micro_batches = split(batch, self._token_budget, self._settings.min_shared_tokens)
        outputs = TokenOutputs(*torch.empty(2, len(batch.columns.episode)))
        if not micro_batches:
            return Pass(outputs, computed_tokens=0)

        def forward_step(source: Iterator[MicroBatch], module: nn.Module) -> tuple[Tensor, Any]:
            return self._forward(module, next(source), batch.columns, loss)

        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(micro_batches),
            model=module,
            num_microbatches=len(micro_batches),
            seq_length=self._token_budget,
            micro_batch_size=1,
            forward_only=loss is None,
        )
        for micro_batch, result in zip(micro_batches, results, strict=True):
            for whole, part in zip(outputs, result, strict=True):
                whole[micro_batch.column_index] = part.cpu()
        return Pass(outputs, sum(len(micro.forest.tokens) for micro in micro_batches))

    def _forward(
        self, module: nn.Module, micro_batch: MicroBatch, columns: Columns, loss: Loss | None
    ) -> tuple[Tensor, Any]:
        """What Megatron's schedules expect: an output, and a function from it to the loss."""
        device = self._settings.device.torch_device
        forest = micro_batch.forest.to(device)
        columns = columns[micro_batch.column_index].to(device)

        def finish(hidden: Tensor) -> tuple[Tensor, int, TokenOutputs]:
            weight = self._gpt.head_weight()
            outputs = token_outputs(
                hidden, weight, forest.predictors, forest.targets, columns.temperature
            )
            total = total_loss(loss, outputs, columns) if loss else hidden.new_zeros(())
            return total, 0, TokenOutputs(*(values.detach() for values in outputs))

        return module(forest.tokens, forest.positions, forest.segments), finish

    def _fitting_token_budget(self) -> int:
        config = self._gpt.config
        # What autograd keeps for one token in one layer, give or take.
        values = 9 * config.hidden_size + 3 * config.ffn_hidden_size
        token_bytes = values * config.num_layers * self._settings.dtype.itemsize
        fitting = int(self._settings.device.memory_bytes() * _ACTIVATION_SHARE / token_bytes)
        least, most = _AUTO_BUDGET_RANGE
        return max(least, min(fitting, most))
