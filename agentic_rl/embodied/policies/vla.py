"""A vision-language-action policy on SmolVLM, with tokenised actions or a flow expert.

The language model reads the images, the instruction, the state and then learned queries. As in
OpenVLA-OFT (arXiv 2502.19645), all of a chunk comes from that one pass.
"""

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer

from agentic_rl.embodied.config import PolicyConfig
from agentic_rl.embodied.policies.base import ActionPolicy, Observations, Sample, Scores
from agentic_rl.embodied.policies.flow import Expert
from agentic_rl.embodied.policies.networks import Mlp
from agentic_rl.embodied.policies.plain import categorical_scores, draw_choices
from agentic_rl.embodied.spaces import INSTRUCTION, STATE, Spaces
from agentic_rl.errors import UserError
from agentic_rl.weights.hub import model_folder

_FAMILIES = ("smolvlm", "idefics3")
_ADAPTED = ["q_proj", "k_proj", "v_proj", "o_proj"]


class Backbone(nn.Module):
    """Gives [batch, queries, size]. The vision tower is frozen, and so is the rest but for LoRA."""

    def __init__(self, spaces: Spaces, keys: PolicyConfig, queries: int) -> None:
        super().__init__()
        folder = model_folder(keys.model or "")
        if (config := AutoConfig.from_pretrained(folder)).model_type not in _FAMILIES:
            raise UserError(f"policy.model is a {config.model_type} model; give a SmolVLM")
        if keys.image_size % (unit := config.vision_config.patch_size * config.scale_factor):
            raise UserError(f"policy.image_size must be a multiple of {unit} for {keys.model}")
        whole = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.vlm = whole.model.requires_grad_(False)
        if keys.lora_rank:
            lora = LoraConfig(r=keys.lora_rank, lora_alpha=keys.lora_rank, target_modules=_ADAPTED)
            inject_adapter_in_model(lora, self.vlm.text_model)
        self._tokenizer, self._side = AutoTokenizer.from_pretrained(folder), keys.image_size
        self._images, self.size = list(spaces.images), config.text_config.hidden_size
        self.state = nn.Linear(spaces.state_size, self.size) if spaces.state_size else None
        self.queries = nn.Parameter(0.1 * torch.randn(queries, self.size))

    def forward(self, observations: Observations) -> Tensor:
        pieces = [self._see(observations[key]) for key in self._images]
        masks = [torch.ones_like(own[..., 0], dtype=torch.bool) for own in pieces]
        if INSTRUCTION in observations:
            words, mask = self._read(observations[INSTRUCTION])
            pieces, masks = [*pieces, words], [*masks, mask]
        last = [self.state(observations[STATE])[:, None]] if self.state else []
        last.append(self.queries.expand(len(pieces[0]), -1, -1))
        mask = torch.cat([*masks, *(torch.ones_like(o[..., 0], dtype=torch.bool) for o in last)], 1)
        hidden = self.vlm.text_model(
            inputs_embeds=torch.cat(pieces + last, 1),
            attention_mask=mask,
            position_ids=mask.cumsum(1) - 1,  # so that padding for another row changes nothing
            use_cache=False,
        ).last_hidden_state
        return functional.layer_norm(hidden[:, -len(self.queries) :], (self.size,))

    @torch.no_grad()
    def _see(self, images: Tensor) -> Tensor:
        pixels = images.permute(0, 3, 1, 2) / 127.5 - 1
        pixels = functional.interpolate(pixels, self._side, mode="bilinear", antialias=True)
        return self.vlm.connector(self.vlm.vision_model(pixel_values=pixels).last_hidden_state)

    def _read(self, instructions: Tensor) -> tuple[Tensor, Tensor]:
        texts = [row.tobytes().rstrip(b"\0").decode() for row in instructions.cpu().numpy()]
        rows = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        rows = [torch.tensor(row, dtype=torch.long) for row in rows]
        ids = nn.utils.rnn.pad_sequence(rows, True, -1).to(instructions.device)
        return self.vlm.get_input_embeddings()(ids.clamp(min=0)), ids >= 0


class _Vla(ActionPolicy):
    is_pretrained = True

    def __init__(self, spaces: Spaces, keys: PolicyConfig, queries: int) -> None:
        super().__init__(spaces, keys.chunk)
        self.backbone = Backbone(spaces, keys, queries)
        self.critic = Mlp([self.backbone.size, *keys.hidden, 1], torch.tanh, gain=1.0)

    def value(self, observations: Observations) -> Tensor:
        """The critic's loss does not reach the backbone, which would move the policy."""
        with torch.no_grad():
            features = self.backbone(observations)[:, 0]
        return self.critic(features).squeeze(-1)


class TokenVla(_Vla):
    """Each number of each action is a token: one of `policy.bins` equal parts of its range."""

    def __init__(self, spaces: Spaces, keys: PolicyConfig) -> None:
        super().__init__(spaces, keys, keys.chunk * spaces.action_size)
        self._bins = spaces.choices or keys.bins
        self.head = Mlp([self.backbone.size, *keys.hidden, self._bins], torch.tanh, gain=0.01)

    def forward(self, observations: Observations) -> Tensor:
        """Returns [batch, chunk, action size, bins]."""
        return self.head(self.backbone(observations)).unflatten(1, (self.chunk, -1))

    def act(self, observations: Observations) -> Tensor:
        return self._actions(self(observations).argmax(-1))

    def sample(self, observations: Observations) -> Sample:
        tokens = draw_choices(logits := self(observations))
        logprobs = categorical_scores(logits, tokens).logprobs.sum(-1)
        return Sample(self._actions(tokens.squeeze(-1)), logprobs, tokens)

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        return Scores(*(own.sum(-1) for own in categorical_scores(self(observations), draws)))

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        tokens = actions if self.spaces.choices else (actions + 1) / 2 * self._bins
        draws = tokens.long().clamp(0, self._bins - 1)[..., None]
        return -self.score(observations, draws).logprobs

    def _actions(self, tokens: Tensor) -> Tensor:
        return tokens if self.spaces.choices else (2 * tokens + 1) / self._bins - 1


class FlowVla(_Vla):
    def __init__(self, spaces: Spaces, keys: PolicyConfig) -> None:
        super().__init__(spaces, keys, 1)
        self.expert = Expert(self.backbone.size, spaces.action_size, keys)

    def act(self, observations: Observations) -> Tensor:
        return self.expert.act(self.backbone(observations)[:, 0])

    def sample(self, observations: Observations) -> Sample:
        return self.expert.sample(self.backbone(observations)[:, 0])

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        return self.expert.score(self.backbone(observations)[:, 0], draws)

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        return self.expert.imitation_loss(self.backbone(observations)[:, 0], actions)
