"""A transformers model that scores batches. Every rank makes the same calls with the same batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributions import Categorical
from transformers import AttentionInterface
from transformers.core_model_loading import revert_weight_conversion

from agentic_rl.batching.micro_batches import MicroBatch
from agentic_rl.batching.padded import Block, deal_blocks
from agentic_rl.batching.shares import deal
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.errors import UserError
from agentic_rl.core.model import (
    DistilledOutputs,
    Loss,
    Pass,
    TokenOutputs,
    ValueOutputs,
    total_loss,
)
from agentic_rl.devices.offload import Offload
from agentic_rl.trainers.budget import fitting_token_budget
from agentic_rl.trainers.divergence import Predictions, policy_outputs
from agentic_rl.trainers.head import VocabularyShard
from agentic_rl.trainers.hf import sharding
from agentic_rl.trainers.hf.lora import Lora
from agentic_rl.trainers.hf.scorer import FOREST_ATTENTION, Scorer, attend_in_forest
from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.trainers.writing import write_gathered
from agentic_rl.weights.architecture import can_branch, has_vision, read_config
from agentic_rl.weights.buckets import NamedTensors
from agentic_rl.weights.hf_folder import copy_model_files
from agentic_rl.weights.hf_model import load_model, reuse_last_encoding
from agentic_rl.weights.pictures import PictureProcessor


@dataclass(frozen=True)
class _Piece:
    """A micro-batch of either layout, on the device."""

    inputs: dict[str, Any]
    predictors: Tensor
    targets: Tensor
    column_index: Tensor
    columns: Columns


class HfModel:
    trains = False

    def __init__(self, folder: Path, settings: ComputeSettings, *, critic: bool = False) -> None:
        config, device = read_config(folder), settings.device
        self._source, self._settings, self._is_critic = folder, settings, critic
        self._device, self._memory = device.torch_device, Offload()
        self._pictures = PictureProcessor(folder)
        self._branches = can_branch(config)
        self._token_budget = settings.micro_batch_tokens or fitting_token_budget(
            config.get_text_config(), settings, device.memory_bytes()
        )
        AttentionInterface.register(FOREST_ATTENTION, attend_in_forest)
        attention = FOREST_ATTENTION if self._branches else None
        self._model = load_model(folder, device, settings.dtype, attention)
        self._stored_names = set(self._model.state_dict())
        self._lora = self._choose_what_learns()
        reuse_last_encoding(self._model)
        self._scorer = Scorer(self._model, critic=critic)
        sharding.shard(self._scorer, self._model, settings)
        self._has_plain_head = critic or self._branches or self._head_is_one_product()

    @torch.no_grad()
    def score(self, batch: Batch) -> Pass[Any]:
        return self._run(batch, None, None)

    @torch.no_grad()
    def predict(self, batch: Batch) -> Predictions:
        """As a teacher."""
        if not self._has_plain_head:
            raise UserError("algorithm.loss: jsd needs a model whose head is one matrix product")
        weight = self._whole(self._model.get_output_embeddings().weight).to(self._settings.dtype)
        table, _ = self._table(
            batch, weight.shape[1], lambda piece: self._forward(piece, lambda h, _: (h.T,))[0]
        )
        return Predictions(table.T.to(weight.dtype), VocabularyShard(weight))

    def weights(self) -> NamedTensors:
        """Every parameter once and whole, under the name that the sampler knows it by."""
        return self._in_memory() if self._settings.names_as_in_memory else self._as_stored()

    def offload(self, *, keep_weights: bool) -> None:
        if not keep_weights:
            self._memory.move_to_host(map(sharding.local, self._scorer.parameters()))

    def restore(self) -> None:
        self._memory.restore()

    def export(self, folder: Path) -> None:
        write_gathered(self._as_stored(), folder)
        if dist.get_rank() == 0:
            copy_model_files(self._source, folder, self._settings.dtype)
        if self._lora:
            self._lora.export(folder / "adapter", self._whole)

    def without_adapters(self) -> "BaseWeights":
        assert self._lora
        return BaseWeights(self, self._lora)

    def _choose_what_learns(self) -> Lora | None:
        """The language model, or its adapters."""
        model, lora = self._model, self._settings.lora
        model.requires_grad_(False)
        if self.trains and not lora:
            (model.get_decoder() if has_vision(model.config) else model).requires_grad_(True)
            model.get_output_embeddings().requires_grad_(not self._is_critic)
            model.get_input_embeddings().requires_grad_(True)
        return Lora(model, lora) if self.trains and lora else None

    def _whole(self, parameter: Tensor) -> Tensor:
        return sharding.whole(parameter, self._memory)

    def _in_memory(self) -> NamedTensors:
        model = self._model
        plain = ((name, self._whole(parameter)) for name, parameter in model.named_parameters())
        for name, tensor in self._lora.merged(model, self._whole) if self._lora else plain:
            yield name, tensor.to(self._settings.dtype)

    def _buffers(self) -> NamedTensors:
        """Those that a model folder holds, such as a router's bias. They never change."""
        return ((n, b) for n, b in self._model.named_buffers() if n in self._stored_names)

    def _as_stored(self) -> NamedTensors:
        for name, tensor in chain(self._in_memory(), self._buffers()):
            yield from revert_weight_conversion(self._model, {name: tensor}).items()

    @torch.no_grad()
    def _head_is_one_product(self) -> bool:
        """Some models scale or cap their logits, and so must compute them whole."""
        head, ids = self._model.get_output_embeddings(), torch.arange(1, 5, device=self._device)

        def compare(hidden: Tensor, logits: Tensor) -> tuple[Tensor]:
            return (torch.nn.functional.linear(hidden[None], head.weight)[0] == logits,)

        return bool(
            self._scorer({"input_ids": ids[None]}, ids - 1, compare, wants_logits=True)[0].all()
        )

    def _run(self, batch: Batch, loss: Loss[Any] | None, teacher: Predictions | None) -> Pass[Any]:
        kind = ValueOutputs if self._is_critic else DistilledOutputs if teacher else TokenOutputs

        def work(piece: _Piece) -> Tensor:
            theirs = teacher and teacher[piece.column_index]
            outputs = kind(*self._forward(piece, partial(self._head, piece, theirs)))
            if loss:  # FSDP averages over the ranks, and the weights already hold the denominator
                (total_loss(loss, outputs, piece.columns) * dist.get_world_size()).backward()
            return torch.stack(outputs).detach()

        table, tokens = self._table(batch, len(kind._fields), work)
        return Pass(kind(*table.cpu()), tokens)

    def _forward(
        self, piece: _Piece, finish: Callable[..., tuple[Tensor, ...]]
    ) -> tuple[Tensor, ...]:
        return self._scorer(
            piece.inputs, piece.predictors, finish, wants_logits=not self._has_plain_head
        )

    def _head(
        self, piece: _Piece, teacher: Predictions | None, hidden: Tensor, logits: Tensor
    ) -> tuple[Tensor, ...]:
        columns = piece.columns
        if self._is_critic:
            return (hidden.float() @ self._scorer.score.weight.float().squeeze(0),)
        if self._has_plain_head:
            vocabulary = VocabularyShard(self._model.get_output_embeddings().weight)
            return tuple(
                policy_outputs(Predictions(hidden, vocabulary), piece.targets, columns, teacher)
            )
        scaled = logits.float() / columns.temperature[:, None]
        distribution = Categorical(logits=scaled, validate_args=False)
        logprobs = distribution.log_prob(piece.targets).clone()  # FSDP wants no view
        return logprobs, distribution.entropy()

    def _table(
        self, batch: Batch, width: int, work: Callable[[_Piece], Tensor]
    ) -> tuple[Tensor, int]:
        """`width` values for each action token, on every rank; and the tokens computed."""
        table = torch.zeros(width, len(batch.columns.episode), device=self._device)
        tokens = torch.zeros((), dtype=torch.int32, device=self._device)
        for piece in self._pieces(batch):
            table[:, piece.column_index] = work(piece).float()
            tokens += piece.inputs["input_ids"].numel()
        dist.all_reduce(table)
        dist.all_reduce(tokens)
        return table, int(tokens)

    def _pieces(self, batch: Batch) -> Iterator[_Piece]:
        settings, rank, budget = self._settings, dist.get_rank(), self._token_budget
        if self._branches:
            dealt = deal(batch, budget, settings.min_shared_tokens, settings.parallelism, rank)
            return map(self._of_forest, [micro_batch.to(self._device) for micro_batch in dealt])
        blocks = deal_blocks(batch, budget, settings.parallelism.data)[rank]
        return (self._of_block(block, batch.columns[block.column_index]) for block in blocks)

    def _of_forest(self, own: MicroBatch) -> _Piece:
        forest = own.forest
        inputs = {"input_ids": forest.tokens[None], "position_ids": forest.positions[None]}
        and_layout = {**inputs, "segments": forest.segments}
        return _Piece(and_layout, forest.predictors, forest.targets, own.column_index, own.columns)

    def _of_block(self, block: Block, columns: Columns) -> _Piece:
        ids, predictors, targets = (
            t.to(self._device) for t in (block.tokens, block.predictors, block.targets)
        )
        inputs = {"input_ids": ids, **self._pictures.inputs(block.pictures, ids)}
        return _Piece(inputs, predictors, targets, block.column_index, columns.to(self._device))


@dataclass(frozen=True)
class BaseWeights:
    """With LoRA, the starting model is still in the policy, and costs no memory."""

    policy: HfModel
    lora: Lora

    def score(self, batch: Batch) -> Pass[Any]:
        with self.lora.switched_off():
            return self.policy.score(batch)

    def predict(self, batch: Batch) -> Predictions:
        with self.lora.switched_off():
            return self.policy.predict(batch)

    def offload(self, *, keep_weights: bool) -> None:
        """It has nothing of its own."""

    def restore(self) -> None:
        """It has nothing of its own."""
