"""A request's ids and images, as vLLM takes them."""

import asyncio
import functools
import io
import json
from pathlib import Path
from typing import Any

import PIL.Image
from vllm import TokensPrompt
from vllm.v1.engine.async_llm import AsyncLLM

from agentic_rl.core.sampling import Image
from agentic_rl.errors import UserError
from agentic_rl.samplers.overrides import SMOLVLM
from agentic_rl.weights.images import ImageProcessor


class Prompts:
    """vLLM spells out each image's tokens itself, and must come to the ids that are trained."""

    def __init__(self, engine: AsyncLLM, folder: Path) -> None:
        self._engine, self._images = engine, ImageProcessor(folder)
        self._span = functools.lru_cache(maxsize=256)(self._images.ids)
        self._turn = asyncio.Lock()  # a processor's tokenizer serves one thread at a time
        if engine.model_config.hf_config.model_type in SMOLVLM:
            _count_unsplit_images()

    async def make(self, ids: list[int], images: tuple[Image, ...]) -> Any:
        if not images:
            return TokensPrompt(prompt_token_ids=ids)
        async with self._turn:
            marked = await asyncio.to_thread(self._with_marks, ids, images)
        [prompt] = await self._engine.renderer.render_cmpl_async([marked])
        if (theirs := list(prompt["prompt_token_ids"])) != ids:
            raise UserError(
                f"vLLM turns a prompt with images into {len(theirs)} tokens that are not the "
                f"trainer's {len(ids)}; use another rollout.backend for this model"
            )
        return prompt

    def _with_marks(self, ids: list[int], images: tuple[Image, ...]) -> TokensPrompt:
        marked: list[int] = []
        done = 0
        for span in map(self._span, images):
            firsts = (n for n in range(done, len(ids)) if ids[n] == span[0])
            start = next((n for n in firsts if ids[n : n + len(span)] == span), None)
            if start is None:
                raise ValueError("a prompt lacks the tokens of one of its images")
            marked += [*ids[done:start], self._images.mark_id]
            done = start + len(span)
        return TokensPrompt(
            prompt_token_ids=marked + ids[done:],
            multi_modal_data={"image": [PIL.Image.open(io.BytesIO(i.png)).copy() for i in images]},
            mm_processor_kwargs=json.loads(images[0].options),
        )


def _count_unsplit_images() -> None:
    """vLLM takes a SmolVLM image that is not split for one of no patches, and its engine dies."""
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    def count(info: Any, **image: Any) -> int:
        return max(1, info._get_image_feature_grid_size(**image)[0])

    Idefics3ProcessingInfo.get_num_patches = count
