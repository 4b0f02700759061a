"""A reward model that gives a number: transformers' sequence classifier, with one label."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from agentic_rl.agents.messages import normalised
from agentic_rl.chat_models import NoSampler
from agentic_rl.core.episode import Failure
from agentic_rl.devices.offload import Offload
from agentic_rl.errors import UserError
from agentic_rl.reward_model.model import NAME, Case, RewardModelSettings, Score
from agentic_rl.runtime import heartbeat

_BATCH_TOKENS = 16384  # with padding


class ScoringModel:
    """A `RewardModel`. Over several devices, it has some layers on each."""

    is_dead = False  # it has no other process

    def __init__(self, settings: RewardModelSettings) -> None:
        self._device, self._memory = settings.engine.device, Offload()
        self._text = settings.text.open(settings.folder, NoSampler())
        is_spread = settings.config.tensor_parallel > 1 and self._device.is_accelerator
        self._model, report = AutoModelForSequenceClassification.from_pretrained(
            settings.folder,
            dtype=settings.engine.dtype,
            device_map="balanced" if is_spread else {"": self._device.torch_device},
            output_loading_info=True,
            trust_remote_code=False,
        )
        if missing := report["missing_keys"]:  # transformers fills them at random
            raise UserError(f"reward_model.path: the model lacks the tensor {min(missing)}")
        self._memory.freeze(self._model.parameters())
        self._own_pad_id = self._model.config.get_text_config().pad_token_id
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def score(self, cases: list[Case]) -> list[Score]:
        return await asyncio.wrap_future(self._thread.submit(self._score, cases))

    async def sleep(self) -> None:
        if self._device.is_accelerator:
            self._memory.move_to_host(self._model.parameters())
            self._device.release_cached_memory()

    async def wake(self) -> None:
        self._memory.restore()

    async def close(self) -> None:
        self._thread.shutdown()

    def _score(self, cases: list[Case]) -> list[Score]:
        encoded = list(map(self._ids, cases))
        scores: dict[tuple[int, ...], float] = {}  # so that equal conversations get equal scores
        for batch in _batches({ids for ids in encoded if not isinstance(ids, Failure)}):
            scores |= zip(batch, self._forward(batch), strict=True)
            heartbeat.beat()
        return [ids if isinstance(ids, Failure) else scores[ids] for ids in encoded]

    def _ids(self, case: Case) -> tuple[int, ...] | Failure:
        text = self._text
        try:
            rendered = text.template.render(normalised(case.messages), [], asks=False)
        except (ValueError, TemplateError) as error:
            return Failure(NAME, f"the reward model's template refuses the conversation: {error}")
        if len(ids := text.codec.encode(rendered, continues=False)) > text.context_tokens:
            limit = text.context_tokens  # cutting it would score another conversation
            return Failure(NAME, f"it has {len(ids)} tokens, and the reward model reads {limit}")
        return tuple(ids)

    @torch.no_grad()
    def _forward(self, batch: list[tuple[int, ...]]) -> list[float]:
        """The model reads its score at the last token that is not its padding's id."""
        if (pad_id := self._own_pad_id) is None:
            pad_id = min(set(range(len(batch) + 1)) - {ids[-1] for ids in batch})
            self._model.config.get_text_config().pad_token_id = pad_id
        rows = [torch.tensor(ids, device=self._model.device) for ids in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)
        mask = pad_sequence(list(map(torch.ones_like, rows)), batch_first=True)
        return (
            self._model(input_ids=ids, attention_mask=mask, use_cache=False)
            .logits[:, 0]
            .float()
            .tolist()
        )


def _batches(sequences: set[tuple[int, ...]]) -> Iterator[list[tuple[int, ...]]]:
    """Sequences of like length go together, so that little is padding."""
    waiting = sorted(sequences, key=lambda ids: (-len(ids), ids))
    while waiting:
        count = max(1, _BATCH_TOKENS // len(waiting[0]))
        yield waiting[:count]
        del waiting[:count]
