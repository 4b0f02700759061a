"""From images to a vision model's inputs, by its own processor."""

import functools
import io
import json
from pathlib import Path
from typing import Any

import PIL.Image
from torch import Tensor

from agentic_rl.core.sampling import Image
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import read_config

_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class ImageProcessor:
    """An `ImageTokenizer` that uses the model folder's own processor."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._process = functools.lru_cache(maxsize=8)(self._process_anew)  # a group shares them

    @property
    def mark_id(self) -> int:
        return self._processor.tokenizer.convert_tokens_to_ids(str(self._processor.image_token))

    def ids(self, image: Image) -> list[int]:
        return self._process((image,))["input_ids"][0].tolist()

    def inputs(self, images: tuple[Image, ...], ids: Tensor) -> dict[str, Any]:
        """The model's image inputs for one row of ids, on the row's device."""
        if not images:
            return {}
        processed, is_image = self._process(images), ids == self._patch_id
        expected = int((processed["input_ids"] == self._patch_id).sum())
        if (found := int(is_image.sum())) != expected:
            raise UserError(f"a prompt has {found} image tokens, and its images make {expected}")
        return {
            name: is_image.long() if name in _TOKEN_TYPES else value.to(ids.device)
            for name, value in processed.items()
            if name not in ("input_ids", "attention_mask") and isinstance(value, Tensor)
        }

    @functools.cached_property
    def _patch_id(self) -> int:
        """The id that stands for a patch of an image. In Gemma's case, it is not the mark."""
        return getattr(read_config(self._folder), "image_token_id", self.mark_id)

    @functools.cached_property
    def _processor(self) -> Any:
        from transformers import AutoProcessor  # over a second, which a run on text is spared

        try:
            return AutoProcessor.from_pretrained(self._folder, trust_remote_code=False)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(f"the processor in {self._folder} cannot be read: {error}") from error

    def _process_anew(self, images: tuple[Image, ...]) -> Any:
        return self._processor(
            text=[str(self._processor.image_token) * len(images)],
            images=[[PIL.Image.open(io.BytesIO(image.png)) for image in images]],
            add_special_tokens=False,
            return_tensors="pt",
            **json.loads(images[0].options),
        )
