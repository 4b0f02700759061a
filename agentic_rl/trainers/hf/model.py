"""A transformers model that scores batches. Every rank makes the same calls, with its share."""

from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributions import Categorical
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface
from transformers.core_model_loading import revert_weight_conversion

from agentic_rl.batching.forest import build_forest, join
from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.shares import Share, SharePass
from agentic_rl.core.batch import Row
from agentic_rl.core.model import DistilledOutputs, Loss, TokenOutputs, ValueOutputs, total_loss
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.devices.offload import Offload
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import has_vision, read_config
from agentic_rl.models.delta_net import has_delta_net
from agentic_rl.models.registry import trains_on_forest
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.budget import measure_sizing
from agentic_rl.trainers.constraints import action_masks
from agentic_rl.trainers.divergence import Predictions, policy_outputs
from agentic_rl.trainers.head import VocabularyShard, token_values
from agentic_rl.trainers.hf import sharding
from agentic_rl.trainers.hf.delta_net import fork_at_branches
from agentic_rl.trainers.hf.lora import Lora
from agentic_rl.trainers.hf.scorer import (
    FOREST_ATTENTION,
    Finish,
    Recomputation,
    Scorer,
    attend_in_forest,
)
from agentic_rl.trainers.ranks import write_export
from agentic_rl.weights.hf_model import load_model, reuse_last_encoding
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.transports import NamedTensors


@dataclass(frozen=True)
class _MicroBatch:
    """A forest or a padded block, on the device."""

    inputs: dict[str, Any]
    predictors: Tensor
    targets: Tensor


class HfModel:
    trains = False

    def __init__(self, folder: Path, settings: TrainerSettings, *, critic: bool = False) -> None:
        config, device = read_config(folder), settings.device
        self._source, self._settings, self._is_critic = folder, settings, critic
        self._device, self._memory = device.torch_device, Offload()
        self._images = ImageProcessor(folder)
        self._grammars = settings.grammars(folder)
        self._branches = trains_on_forest(config)
        AttentionInterface.register(FOREST_ATTENTION, attend_in_forest)
        attention = FOREST_ATTENTION if self._branches else None
        self._model = load_model(folder, device, settings.dtype, attention)
        if has_delta_net(config):
            fork_at_branches(self._model)
        self._stored_names = set(self._model.state_dict())
        self._lora = self._choose_what_learns()
        reuse_last_encoding(self._model)
        self._scorer = Scorer(self._model, critic=critic)
        self._recomputation = Recomputation(sharding.decoder_layers(self._model))
        sharding.shard(self._scorer, self._model, settings)
        self._has_plain_head = critic or self._branches or self._head_is_one_product()
        self._freeze()

    def sizing(self) -> Sizing:
        return measure_sizing(self._source, self._settings, critic=self._is_critic)

    @torch.no_grad()
    def score(self, share: Share) -> SharePass:
        return self._run(share, None, None)

    def vocabulary(self) -> VocabularyShard:
        """As a teacher: the whole head."""
        if not self._has_plain_head:
            raise UserError("algorithm.loss: jsd needs a model whose head is one matrix product")
        weight = self._whole(self._model.get_output_embeddings().weight)
        return VocabularyShard(weight.to(self._settings.dtype))

    @torch.no_grad()
    def predict(self, rows: list[Row]) -> Tensor:
        """As a teacher: [action tokens, hidden size]."""
        return self._forward(self._micro_batch(rows), lambda hidden, _: (hidden,))[0]

    def weights(self) -> NamedTensors:
        """Every parameter once and whole, under the name that the sampler knows it by."""
        return self._in_memory() if self._settings.names_as_in_memory else self._as_stored()

    def offload(self, *, keep_weights: bool) -> None:
        if not keep_weights:
            self._memory.move_to_host(map(sharding.local, self._scorer.parameters()))

    def restore(self) -> None:
        self._memory.restore()

    def export(self, folder: Path) -> None:
        write_export(self._as_stored(), self._source, folder, self._settings)
        if self._lora:
            self._lora.export(folder / "adapter", self._whole)

    def checkpoint_bytes(self) -> int:
        """Returns the bytes that all the ranks save.

        That is what learns and its two moments, and without adapters also the rest.
        """
        parameters = list(self._scorer.parameters())
        learning = sum(3 * p.numel() * p.itemsize for p in parameters if p.requires_grad)
        frozen = sum(p.numel() * p.itemsize for p in parameters if not p.requires_grad)
        return learning + (0 if self._lora else frozen)

    def without_adapters(self) -> "BaseWeights":
        assert self._lora
        return BaseWeights(self, self._lora)

    def _choose_what_learns(self) -> Lora | None:
        """Unfreezes the language model or adds adapters to it, and returns any adapters."""
        model, lora = self._model, self._settings.config.lora_rank
        model.requires_grad_(False)
        if self.trains and not lora:
            (model.get_decoder() if has_vision(model.config) else model).requires_grad_(True)
            model.get_output_embeddings().requires_grad_(not self._is_critic)
            model.get_input_embeddings().requires_grad_(True)
        return Lora(model, self._settings) if self.trains and lora else None

    def _freeze(self) -> None:
        """What does not learn, such as the model under its adapters, goes to the host once."""
        frozen = (p for p in self._scorer.parameters() if not p.requires_grad)
        self._memory.freeze(map(sharding.local, frozen))

    def _whole(self, parameter: Tensor) -> Tensor:
        return sharding.whole(parameter, self._memory)

    def _in_memory(self) -> NamedTensors:
        model = self._model
        plain = ((name, self._whole(parameter)) for name, parameter in model.named_parameters())
        for name, tensor in self._lora.merged(model, self._whole) if self._lora else plain:
            yield name, tensor.to(self._settings.dtype)

    def _buffers(self) -> NamedTensors:
        """The buffers that a model folder holds, such as a router's bias. They never change."""
        return ((n, b) for n, b in self._model.named_buffers() if n in self._stored_names)

    def _as_stored(self) -> NamedTensors:
        for name, tensor in chain(self._in_memory(), self._buffers()):
            yield from revert_weight_conversion(self._model, {name: tensor}).items()

    @torch.no_grad()
    def _head_is_one_product(self) -> bool:
        """False for a model that scales or caps its logits, and so must compute them whole."""
        head, ids = self._model.get_output_embeddings(), torch.arange(1, 5, device=self._device)

        def compare(hidden: Tensor, logits: Tensor) -> tuple[Tensor]:
            return (torch.nn.functional.linear(hidden[None], head.weight)[0] == logits,)

        return bool(
            self._scorer({"input_ids": ids[None]}, ids - 1, compare, wants_logits=True)[0].all()
        )

    def _run(self, share: Share, loss: Loss[Any] | None, teacher: "Teacher | None") -> SharePass:
        kind = ValueOutputs if self._is_critic else DistilledOutputs if teacher else TokenOutputs
        self._recomputation.is_on = share.recompute
        tables, tokens = [torch.empty(len(kind._fields), 0)], 0
        vocabulary = teacher.vocabulary() if teacher else None
        for batch in share.micro_batches():
            theirs = None
            if teacher and vocabulary:
                theirs = Predictions(teacher.predict(batch.teacher_rows or []), vocabulary)
            own, columns = self._micro_batch(batch.rows), batch.columns.to(self._device)
            masks = action_masks(
                [] if self._is_critic else batch.rows, self._grammars, self._device
            )
            head = partial(self._head, own.targets, columns.temperature, masks, theirs)
            outputs = kind(*self._forward(own, head))
            if loss:  # FSDP averages over the ranks, and the weights already hold the denominator
                (total_loss(loss, outputs, columns) * dist.get_world_size()).backward()
            tables.append(torch.stack(outputs).detach().cpu())
            tokens += own.inputs["input_ids"].numel()
        return SharePass(kind(*torch.cat(tables, 1)), share.column_index, tokens)

    def _forward(self, batch: _MicroBatch, finish: Finish) -> tuple[Tensor, ...]:
        return self._scorer(
            batch.inputs, batch.predictors, finish, wants_logits=not self._has_plain_head
        )

    def _head(
        self,
        targets: Tensor,
        temperature: Tensor,
        masks: TokenMasks | None,
        teacher: Predictions | None,
        hidden: Tensor,
        logits: Tensor,
    ) -> tuple[Tensor, ...]:
        if self._is_critic:
            return (token_values(hidden, self._scorer.score.weight),)
        if self._has_plain_head:
            own = Predictions(hidden, VocabularyShard(self._model.get_output_embeddings().weight))
            return tuple(policy_outputs(own, targets, temperature, masks, teacher))
        scaled = logits.float() / temperature[:, None]
        if masks:
            masks.apply_(scaled)
        distribution = Categorical(logits=scaled, validate_args=False)
        logprobs = distribution.log_prob(targets).clone()  # FSDP wants no view
        return logprobs, distribution.entropy()

    def _micro_batch(self, rows: list[Row]) -> _MicroBatch:
        images = rows[0].images if rows else ()  # such a row is alone
        if self._branches:
            forest = build_forest(rows, self._settings.min_shared_tokens).to(self._device)
            ids = forest.tokens[None]
            # With images, the model works out the positions itself, in three dimensions.
            rest = self._images.inputs(images, ids) or {"position_ids": forest.positions[None]}
            inputs = {"input_ids": ids, "segments": forest.segments, **rest}
            return _MicroBatch(inputs, forest.predictors, forest.targets)
        ids, predictors, targets = (tensor.to(self._device) for tensor in _side_by_side(rows))
        inputs = {"input_ids": ids, **self._images.inputs(images, ids)}
        return _MicroBatch(inputs, predictors, targets)


def _side_by_side(rows: list[Row]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens [rows, length], the predictors in the flattened tokens, and the targets.

    It is for a model that can neither branch nor tell packed rows apart. The padding is on the
    right, where a causal model needs no mask to ignore it.
    """
    if not rows:  # two tokens that predict nothing
        return torch.zeros(1, 2, dtype=torch.long), join([]), join([])
    tokens = pad_sequence([torch.from_numpy(row.inputs.ids()) for row in rows], batch_first=True)
    predictors = [n * tokens.shape[1] + row.actions - 1 for n, row in enumerate(rows)]
    return tokens, join(predictors), join([row.targets for row in rows])


@dataclass(frozen=True)
class BaseWeights:
    """The starting model, as the policy with its adapters switched off. It costs no memory."""

    policy: HfModel
    lora: Lora

    def sizing(self) -> Sizing:
        return self.policy.sizing()

    def score(self, share: Share) -> SharePass:
        with self.lora.switched_off():
            return self.policy.score(share)

    def vocabulary(self) -> VocabularyShard:
        return self.policy.vocabulary()

    def predict(self, rows: list[Row]) -> Tensor:
        with self.lora.switched_off():
            return self.policy.predict(rows)

    def offload(self, *, keep_weights: bool) -> None:
        """Does nothing, as it has no tensors of its own."""

    def restore(self) -> None:
        """Does nothing, as it has no tensors of its own."""


Teacher = HfModel | BaseWeights
