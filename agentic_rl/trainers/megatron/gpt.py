"""Megatron's GPTModel, built from a Hugging Face config and run over a prefix forest."""

import re
from collections.abc import Iterator

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from agentic_rl.batching.forest import Forest
from agentic_rl.core.model import DistilledOutputs, TokenOutputs, ValueOutputs
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.models.family import EXPERT_BIAS
from agentic_rl.models.mcore_layout import padded_vocabulary
from agentic_rl.models.registry import family_of
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.divergence import Predictions, policy_outputs
from agentic_rl.trainers.head import VocabularyShard, token_values
from agentic_rl.trainers.megatron.attention import ForestParams, Rotary
from agentic_rl.trainers.megatron.layers import block_spec, rederiving, transformer_config
from agentic_rl.trainers.megatron.routing import Replay, routed_layers


class ForestGPT(GPTModel):
    """One rank's run of layers: the whole model, unless it is split into a pipeline."""

    def __init__(
        self, hf: PreTrainedConfig, settings: TrainerSettings, vp_stage: int | None, *, tied: bool
    ) -> None:
        family = family_of(hf)
        config = transformer_config(family, settings)
        super().__init__(
            config,
            block_spec(family, config, vp_stage),
            vocab_size=padded_vocabulary(hf, settings.parallelism.tensor),
            max_sequence_length=hf.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(False, vp_stage),
            post_process=parallel_state.is_pipeline_last_stage(False, vp_stage),
            share_embeddings_and_output_weights=tied,
            position_embedding_type="none",
            vp_stage=vp_stage,
        )
        self.rotary = Rotary(family, settings.dtype)
        columns = routed_layers(family, settings.parallelism)[self.pg_collection.pp.rank()]
        for layer in self.decoder.layers:
            if layer.is_moe_layer:
                Replay(layer, columns.index(layer.layer_number - 1 - family.dense_layers))

    def set_recomputation(self, is_on: bool) -> None:
        self.config.recompute_granularity = "full" if is_on else None

    def forward(self, forest: Forest, longest: int) -> Tensor:
        """Hidden states. GPTModel's own forward ignores positions, and computes all the logits.

        Between stages they travel padded to the `longest` forest, so no shapes need be exchanged.
        """
        share = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1
        length = len(forest.tokens) // share
        if not self.pre_process:
            self.set_input_tensor(self.decoder.input_tensor[:length])
        embedded = self.embedding(forest.tokens[None], None) if self.pre_process else None
        first = self.pg_collection.tp.rank() * length if self.config.sequence_parallel else 0
        params = ForestParams(
            segments=forest.segments,
            rotation=self.rotary(forest.positions),
            routes=forest.routes and forest.routes.of_tokens(slice(first, first + length)),
        )
        with rederiving():
            hidden = self.decoder(embedded, attention_mask=None, packed_seq_params=params)
        return (
            hidden if self.post_process else pad(hidden, (0, 0, 0, 0, 0, longest // share - length))
        )

    def globally_named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Parameters, named as in the whole model. Megatron numbers from 0 on every rank."""
        for name, parameter in self.state_dict(keep_vars=True).items():  # experts are in order here
            if not isinstance(parameter, nn.Parameter):
                continue
            if found := re.match(r"decoder\.layers\.(\d+)\.(.+)", name):
                layer, rest = self.decoder.layers[int(found[1])], found[2]
                if expert := re.match(r"(mlp\.experts\.local_experts)\.(\d+)\.(.+)", rest):
                    number = layer.mlp.local_expert_indices[int(expert[2])]
                    rest = f"{expert[1]}.{number}.{expert[3]}"
                name = f"decoder.layers.{layer.layer_number - 1}.{rest}"
            elif name == "output_layer.weight" and self.share_embeddings_and_output_weights:
                name = "embedding.word_embeddings.weight"  # the last stage's copy of it
            yield name, parameter

    def expert_biases(self) -> Iterator[tuple[str, Tensor]]:
        """The routers' buffers, named as in the whole model."""
        for layer in self.decoder.layers:
            if layer.is_moe_layer and (bias := layer.mlp.router.expert_bias) is not None:
                yield f"decoder.layers.{layer.layer_number - 1}.mlp.router.{EXPERT_BIAS}", bias


class PolicyGPT(ForestGPT):
    outputs_type = TokenOutputs

    def __init__(
        self, hf: PreTrainedConfig, settings: TrainerSettings, vp_stage: int | None
    ) -> None:
        super().__init__(hf, settings, vp_stage, tied=hf.tie_word_embeddings)
        self._real_vocabulary = hf.vocab_size

    def head(
        self,
        hidden: Tensor,
        forest: Forest,
        temperature: Tensor,
        masks: TokenMasks | None,
        teacher: Predictions | None,
    ) -> TokenOutputs | DistilledOutputs:
        own = self.predictions(hidden, forest)
        return policy_outputs(own, forest.targets, temperature, masks, teacher)

    def predictions(self, hidden: Tensor, forest: Forest) -> Predictions:
        # Each rank's part of the vocabulary gives a part of the gradient; both of these sum it.
        if self.config.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden)
        return Predictions(hidden.squeeze(1)[forest.predictors], self.vocabulary())

    def vocabulary(self) -> VocabularyShard:
        tied, group = self.share_embeddings_and_output_weights, self.pg_collection.tp
        weight = self.shared_embedding_or_output_weight() if tied else self.output_layer.weight
        first = group.rank() * len(weight)
        if first + len(weight) > self._real_vocabulary:
            weight = weight[: self._real_vocabulary - first]  # padding must get no probability
        return VocabularyShard(weight, first, group if group.size() > 1 else None)


class CriticGPT(ForestGPT):
    outputs_type = ValueOutputs

    def __init__(
        self, hf: PreTrainedConfig, settings: TrainerSettings, vp_stage: int | None
    ) -> None:
        super().__init__(hf, settings, vp_stage, tied=False)
        if self.post_process:
            del self.output_layer
            self.value_head = nn.Linear(hf.hidden_size, 1, bias=False, dtype=settings.dtype)
            same_on_all_ranks = torch.Generator().manual_seed(0)
            spread = 1 / (hf.hidden_size + 1)
            nn.init.normal_(self.value_head.weight, std=spread, generator=same_on_all_ranks)

    def head(self, hidden: Tensor, forest: Forest, *_: object) -> ValueOutputs:
        if self.config.sequence_parallel:
            # Every rank computes the whole head, so each already has the whole gradient.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, False)
        predictors = hidden.squeeze(1)[forest.predictors]
        return ValueOutputs(token_values(predictors, self.value_head.weight))
