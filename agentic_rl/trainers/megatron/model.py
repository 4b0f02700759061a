"""A Megatron model that scores batches. Every rank makes the same calls with the same batch."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from agentic_rl.batching.micro_batches import MicroBatch
from agentic_rl.batching.shares import deal
from agentic_rl.core.batch import Batch
from agentic_rl.core.model import DistilledOutputs, Loss, Pass, total_loss
from agentic_rl.devices.offload import Offload
from agentic_rl.trainers.budget import fitting_token_budget
from agentic_rl.trainers.divergence import Predictions
from agentic_rl.trainers.megatron.gpt import CriticGPT, PolicyGPT
from agentic_rl.trainers.megatron.shards import Shards
from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.trainers.writing import write_gathered
from agentic_rl.weights.architecture import read_architecture
from agentic_rl.weights.buckets import NamedTensors
from agentic_rl.weights.hf_folder import copy_model_files
from agentic_rl.weights.mcore_names import McoreLayout

# From the last hidden states to a loss, and a column of values for each action token.
_Finish = Callable[[Tensor, MicroBatch], tuple[Tensor, Tensor]]


class MegatronModel:
    def __init__(self, folder: Path, settings: ComputeSettings, *, critic: bool = False) -> None:
        hf_config, parallelism = read_architecture(folder), settings.parallelism
        self._source = folder
        self._settings = settings
        self._memory = Offload()
        self._token_budget = settings.micro_batch_tokens or fitting_token_budget(
            hf_config, settings, settings.device.memory_bytes()
        )
        stages = range(runs) if (runs := parallelism.virtual_pipeline) > 1 else [None]
        build = CriticGPT if critic else PolicyGPT
        self._chunks = [build(hf_config, settings, stage).to(self._device) for stage in stages]
        parameters = dict(pair for c in self._chunks for pair in c.globally_named_parameters())
        self._shards = Shards(parameters, McoreLayout(hf_config, parallelism.tensor))
        self._shards.read(folder, self._set_weight, skip={"value_head.weight"})

    @torch.no_grad()
    def score(self, batch: Batch) -> Pass[Any]:
        return self._run_schedule(self._chunks, batch, loss=None)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Predictions | None:
        """As a teacher. None on a pipeline stage that has no head."""
        last = self._chunks[-1]

        def finish(hidden: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
            return hidden.new_zeros(()), last.predictions(hidden, micro_batch.forest).hidden.T

        table, _ = self._run(self._chunks, batch, finish, last.config.hidden_size, trains=False)
        dtype = self._settings.dtype
        return Predictions(table.T.to(dtype), last.vocabulary()) if last.post_process else None

    def weights(self) -> NamedTensors:
        """Every parameter once, whole and under its Hugging Face name."""
        parameters, read = self._shards.parameters, self._memory.readable
        return self._shards.gather(lambda name: read(parameters[name]), self._settings.dtype)

    def offload(self, *, keep_weights: bool) -> None:
        """Until `restore`, the model can only be read: by `weights`, `export` and `save`."""
        if not keep_weights:
            self._memory.move_to_host(self._shards.parameters.values())

    def restore(self) -> None:
        self._memory.restore()

    def export(self, folder: Path) -> None:
        write_gathered(self.weights(), folder)
        if dist.get_rank() == 0:
            copy_model_files(self._source, folder, self._settings.dtype)

    @property
    def _device(self) -> torch.device:
        return self._settings.device.torch_device

    def _set_weight(self, name: str, shard: Tensor) -> None:
        self._shards.parameters[name].copy_(shard)

    def _run_schedule(
        self,
        modules: Sequence[nn.Module],
        batch: Batch,
        loss: Loss[Any] | None,
        teacher: Predictions | None = None,
    ) -> Pass[Any]:
        def finish(hidden: Tensor, micro_batch: MicroBatch) -> tuple[Tensor, Tensor]:
            columns, theirs = micro_batch.columns, teacher and teacher[micro_batch.column_index]
            outputs = self._chunks[-1].head(hidden, micro_batch.forest, columns, theirs)
            total = total_loss(loss, outputs, columns) if loss else hidden.new_zeros(())
            return total, torch.stack(outputs).detach()

        kind = DistilledOutputs if loss and batch.teacher_rows else self._chunks[-1].outputs_type
        table, tokens = self._run(modules, batch, finish, len(kind._fields), trains=bool(loss))
        return Pass(kind(*table.cpu()), tokens)

    def _run(
        self,
        modules: Sequence[nn.Module],
        batch: Batch,
        finish: _Finish,
        width: int,
        *,
        trains: bool,
    ) -> tuple[Tensor, int]:
        """`width` values for each action token, on every rank; and the tokens computed."""
        settings, rank = self._settings, parallel_state.get_data_parallel_rank()
        dealt = deal(
            batch, self._token_budget, settings.min_shared_tokens, settings.parallelism, rank
        )
        mine = [micro_batch.to(self._device) for micro_batch in dealt]
        results = self._run_micro_batches(modules, mine, finish, trains=trains) if mine else []
        for chunk in self._chunks:
            chunk.set_input_tensor(None)  # or a pipeline stage keeps its last one on the device
        # One rank of each data-parallel replica fills in its tokens, and the sum has them all.
        table = torch.zeros(width, len(batch.columns.episode), device=self._device)
        if results and parallel_state.get_tensor_model_parallel_rank() == 0:
            for micro_batch, result in zip(mine, results, strict=True):
                table[:, micro_batch.column_index] = result.float()
        dist.all_reduce(table)
        tokens = torch.tensor(sum(len(m.forest.tokens) for m in mine), dtype=torch.int32)
        dist.all_reduce(
            tokens := tokens.to(self._device), group=parallel_state.get_data_parallel_group()
        )
        return table, int(tokens)

    def _run_micro_batches(
        self,
        modules: Sequence[nn.Module],
        micro_batches: list[MicroBatch],
        finish: _Finish,
        *,
        trains: bool,
    ) -> list[Tensor]:
        """Each micro-batch's values on the last pipeline stage, and none on the others."""
        longest = max(len(micro_batch.forest.tokens) for micro_batch in micro_batches)

        def forward_step(source: Iterator[MicroBatch], module: nn.Module) -> tuple[Tensor, Any]:
            micro_batch = next(source)

            def loss_function(hidden: Tensor) -> tuple[Tensor, int, Tensor]:
                total, values = finish(hidden, micro_batch)
                return total, 0, values

            return module(micro_batch.forest, longest), loss_function

        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(micro_batches) for _ in modules],
            model=list(modules),
            num_microbatches=len(micro_batches),
            seq_length=longest,
            micro_batch_size=1,
            forward_only=not trains,
        )
