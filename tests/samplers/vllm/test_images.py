import asyncio
import io
import os
from dataclasses import replace
from unittest import mock

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from agentic_rl.core.sampling import Image
from agentic_rl.errors import UserError
from agentic_rl.samplers.backend import open_sampler
from tests.support.local import load_weights, sampler_settings
from tests.support.requests import request

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_vllm")]

RED, BLUE = (PIL.Image.new("RGB", (20, 24), colour) for colour in ("red", "blue"))
# They fill blocks of the cache with the same ids, for other pixels.
TEXT = "look <image> and 0123456789 <image> 0123456789 what"


def shown(folder, pictures):
    """Returns transformers' inputs, and a request for the same."""
    inputs = AutoProcessor.from_pretrained(folder)(text=TEXT, images=pictures, return_tensors="pt")
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files, strict=True):
        picture.save(file, "PNG")
    images = tuple(Image(file.getvalue(), "{}") for file in files)
    return inputs, replace(request(inputs["input_ids"][0].tolist()), images=images)


async def assert_as_transformers(sampler, folder):
    model = AutoModelForImageTextToText.from_pretrained(folder)
    for pictures in ([RED, BLUE], [BLUE, BLUE]):
        inputs, asked = shown(folder, pictures)
        sample = await sampler.sample(asked)
        ids = torch.tensor([asked.prompt_ids + sample.ids])
        logits = model(ids, pixel_values=inputs["pixel_values"]).logits[0, -11:-1]
        expected = (logits / 0.7).log_softmax(1)[range(10), sample.ids]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_images_give_transformers_logprobs_before_and_after_a_sync(tiny):
    old, new = tiny("vision"), tiny("vision", 1)
    _, asked = shown(old, [RED, BLUE])

    async def scenario(sampler):
        await assert_as_transformers(sampler, old)
        await sampler.pause()
        await load_weights(sampler, load_file(new / "model.safetensors").items(), 1)
        await sampler.wake()
        await assert_as_transformers(sampler, new)

        wild = (request([5], seed, tokens=40, temperature=50.0) for seed in range(64))
        drawn = {id for got in await asyncio.gather(*map(sampler.sample, wild)) for id in got.ids}
        assert sampler._rules.banned
        assert not drawn & sampler._rules.banned

        longer = [sampler._prompts._span(asked.images[0])[0]]  # as if vLLM counted otherwise
        sampler._prompts._span = lambda _: longer
        with pytest.raises(UserError, match="not the trainer's"):
            await sampler.sample(asked)

    async def with_sampler():
        sampler = await open_sampler(old, sampler_settings(256, backend="vllm"))
        try:
            await scenario(sampler)
        finally:
            await sampler.close()

    with mock.patch.dict(os.environ):
        asyncio.run(with_sampler())
