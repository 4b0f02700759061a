"""A Megatron model that scores batches. Every rank makes the same calls, with its own share."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from agentic_rl.batching.forest import build_forest
from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.batch import Batch, Row
from agentic_rl.core.model import DistilledOutputs, Loss, total_loss
from agentic_rl.devices.offload import Offload
from agentic_rl.models.mcore_layout import McoreLayout
from agentic_rl.models.registry import family_of, read_architecture
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.budget import measure_sizing
from agentic_rl.trainers.constraints import action_masks
from agentic_rl.trainers.divergence import Predictions
from agentic_rl.trainers.flops import parameter_shapes
from agentic_rl.trainers.megatron.context_parallel import ForestPart
from agentic_rl.trainers.megatron.gpt import CriticGPT, PolicyGPT
from agentic_rl.trainers.megatron.loading import load_weights
from agentic_rl.trainers.megatron.routing import routed_layers
from agentic_rl.trainers.megatron.shards import Shards
from agentic_rl.trainers.ranks import write_export
from agentic_rl.weights.transports import Gathering, NamedTensors

# From a micro-batch's last hidden states and its number, to a loss and a result on the host.
_Finish = Callable[[Tensor, ForestPart, int], tuple[Tensor, Tensor]]
# A teacher runs this many micro-batches a stage ahead, so that a pipeline is mostly full.
_TEACHERS_LEAD = 8


class MegatronModel:
    def __init__(self, folder: Path, settings: TrainerSettings, *, critic: bool = False) -> None:
        hf_config, parallelism = read_architecture(folder), settings.parallelism
        self._source, self._is_critic = folder, critic
        self._settings = settings
        self._device = settings.device.torch_device
        self._memory = Offload()
        self._grammars = settings.grammars(folder)
        stages = range(runs) if (runs := parallelism.virtual_pipeline) > 1 else [None]
        build = CriticGPT if critic else PolicyGPT
        self._chunks = [build(hf_config, settings, stage).to(self._device) for stage in stages]
        parameters = dict(pair for c in self._chunks for pair in c.globally_named_parameters())
        layout = McoreLayout(hf_config, parallelism.tensor)
        self._shards = Shards(parameters, layout)
        self._expert_biases = load_weights(folder, self._chunks, layout)

    def sizing(self) -> Sizing:
        sizing = measure_sizing(self._source, self._settings, critic=self._is_critic)
        family = family_of(read_architecture(self._source))
        return replace(sizing, routed_layers=routed_layers(family, self._settings.parallelism))

    @torch.no_grad()
    def score(self, share: Share) -> SharePass | None:
        return self._run(self._chunks, share, loss=None, teacher=None)

    @torch.no_grad()
    def predict(self, micro_batches: list[Batch]) -> list[Tensor]:
        """As a teacher: [action tokens, hidden size] for each, on the last stage's host."""

        def finish(hidden: Tensor, part: ForestPart, _: int) -> tuple[Tensor, Tensor]:
            own = self._chunks[-1].predictions(hidden, part.forest).hidden
            return hidden.new_zeros(()), part.joined(own).cpu()

        parts = [self._own_part(batch.teacher_rows or []) for batch in micro_batches]
        return self._run_schedule(self._chunks, parts, finish, trains=False)

    def weights(self) -> NamedTensors:
        """Every tensor once, whole and under its Hugging Face name."""
        biases = ((name, bias.to(self._device)) for name, bias in self._expert_biases.items())
        return self._whole_parameters().followed_by(biases)

    def offload(self, *, keep_weights: bool) -> None:
        """Until `restore`, the model can only be read: by `weights`, `export` or a save."""
        # Sequence parallelism keeps this at the size of the largest micro-batch so far.
        parallel_state.get_global_memory_buffer().buffer.clear()
        if not keep_weights:
            self._memory.move_to_host(self._shards.parameters.values())

    def freeze(self) -> None:
        """Marks the model as one that never learns, so its weights go to the host only once."""
        self._memory.freeze(self._shards.parameters.values())

    def restore(self) -> None:
        self._memory.restore()

    def export(self, folder: Path) -> None:
        write_export(self._whole_parameters(), self._source, folder, self._settings)

    def checkpoint_bytes(self) -> int:
        """Returns the bytes that all ranks save: each parameter and two moments, in float32."""
        shapes = parameter_shapes(self._source)
        if self._is_critic:
            shapes.pop("lm_head.weight", None)
        return 12 * sum(map(math.prod, shapes.values()))

    def _whole_parameters(self) -> Gathering:
        parameters, read = self._shards.parameters, self._memory.readable
        return self._shards.gather(lambda name: read(parameters[name]), self._settings.dtype)

    def _own_part(self, rows: list[Row]) -> ForestPart:
        layout = self._settings.parallelism
        multiple = layout.context * (layout.tensor if layout.sequence else 1)
        forest = build_forest(rows, self._settings.min_shared_tokens, multiple)
        return ForestPart.of(forest, parallel_state.get_context_parallel_group())

    def _run(
        self,
        modules: Sequence[nn.Module],
        share: Share,
        loss: Loss[Any] | None,
        teacher: "MegatronModel | None",
    ) -> SharePass | None:
        """Runs a pass over the share. Returns None on all but one of its ranks."""
        layout = self._settings.parallelism
        batches = share.micro_batches(parallel_state.get_pipeline_model_parallel_rank())
        for chunk in self._chunks:
            chunk.set_recomputation(share.recompute)
        kind = DistilledOutputs if teacher else self._chunks[-1].outputs_type
        tables, tokens = [torch.empty(len(kind._fields), 0)], 0
        lead = _TEACHERS_LEAD * layout.pipeline if layout.pipeline > 1 else 1
        at_once = lead if teacher else max(1, len(batches))
        for start in range(0, len(batches), at_once):
            some = batches[start : start + at_once]
            parts = [self._own_part(batch.rows) for batch in some]
            finish = self._finish_with_head(some, loss, teacher)
            tables += self._run_schedule(modules, parts, finish, trains=bool(loss))
            tokens += layout.context * sum(len(part.forest.tokens) for part in parts)
        groups = self._chunks[-1].pg_collection
        if not self._chunks[-1].post_process or groups.tp.rank() or groups.cp.rank():
            return None
        return SharePass(kind(*torch.cat(tables, 1)), share.column_index, tokens)

    def _finish_with_head(
        self, batches: list[Batch], loss: Loss[Any] | None, teacher: "MegatronModel | None"
    ) -> _Finish:
        predicted = teacher.predict(batches) if teacher else []

        def finish(hidden: Tensor, part: ForestPart, number: int) -> tuple[Tensor, Tensor]:
            columns, theirs = batches[number].columns.to(self._device), None
            if teacher:
                states = predicted[number].to(self._device)[part.actions]
                theirs = Predictions(states, teacher._chunks[-1].vocabulary())
            temperature = columns.temperature[part.actions]
            rows = [] if self._is_critic else batches[number].rows
            if masks := action_masks(rows, self._grammars, self._device):
                masks = masks[part.actions]
            own = self._chunks[-1].head(hidden, part.forest, temperature, masks, theirs)
            outputs = type(own)(*map(part.joined, own))
            total = total_loss(loss, outputs, columns) if loss else hidden.new_zeros(())
            return total, torch.stack(outputs).detach().cpu()

        return finish

    def _run_schedule(
        self,
        modules: Sequence[nn.Module],
        parts: list[ForestPart],
        finish: _Finish,
        *,
        trains: bool,
    ) -> list[Tensor]:
        """Each micro-batch's result on the last pipeline stage, and none on the others."""
        longest = max(len(part.forest.tokens) for part in parts)

        def forward_step(numbers: Iterator[int], module: nn.Module) -> tuple[Tensor, Any]:
            part = parts[number := next(numbers)].to(self._device)

            def loss_function(hidden: Tensor) -> tuple[Tensor, int, Tensor]:
                total, result = finish(hidden, part, number)
                return total, 0, result

            return module(part.forest, longest), loss_function

        results = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(range(len(parts))) for _ in modules],
            model=list(modules),
            num_microbatches=len(parts),
            seq_length=longest * self._settings.parallelism.context,
            micro_batch_size=1,
            forward_only=not trains,
        )
        for chunk in self._chunks:
            chunk.set_input_tensor(None)  # or a pipeline stage keeps its last one on the device
        return results
