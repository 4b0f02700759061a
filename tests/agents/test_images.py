"""An image's whole way: from a message, through the sampler, to the trainer's gradient."""

import asyncio
import base64
import io
import json
from unittest.mock import Mock

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from agentic_rl.agents import images
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.chat_models import PolicySettings
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.loop.episode_json import as_json, from_json
from agentic_rl.models.config import ModelConfig
from tests.support.batches import LOSS, trainable
from tests.support.local import gradients, make_sampler, make_trainer
from tests.support.scripted import group_request
from tests.support.tiny import VOCABULARY

RED, BLUE = (Image.new("RGB", (20, 20), colour) for colour in ("red", "blue"))


def showing(image, kind="image"):
    return {
        "role": "user",
        "content": [{"type": kind, kind: image}, {"type": "text", "text": "what"}],
    }


def episodes(folder, agent, options, size=1):
    keys = ModelConfig(
        path="", tool_format="tags", vision=options is not None, image_options=options or {}
    )
    policy = PolicySettings(keys, 512, VOCABULARY, TemplateChoice()).open(
        folder, make_sampler(folder)
    )
    return asyncio.run(FunctionRunner(agent, policy, 60, 9).run([group_request(size=size)]))[
        0
    ].episodes


def test_sampler_trainer_and_transformers_see_the_same(tiny):
    async def agent(task, chat):
        first = await chat.complete([showing(RED)])
        await chat.complete([showing(RED), first.message, showing(BLUE)])
        await chat.complete([showing(BLUE), first.message, showing(BLUE)])  # the same text
        return 1

    folder = tiny("vision")
    group = [from_json(json.loads(json.dumps(as_json(e)))) for e in episodes(folder, agent, {}, 3)]
    assert [(t.parent, len(t.images)) for t in group[0].turns] == [(None, 1), (0, 1), (None, 2)]
    batch, trainer = trainable(group, [1.0] * 3), make_trainer(folder, backend="hf")
    found = trainer.forward_backward(batch, LOSS).outputs.logprobs
    torch.testing.assert_close(found, batch.columns.sampler_logprobs, atol=1e-4, rtol=0)
    assert not any("vision" in name for name in gradients(trainer))

    processor, turn = AutoProcessor.from_pretrained(folder), group[0].turns[0]
    text = processor.apply_chat_template([showing(None)], add_generation_prompt=True)
    inputs = processor(text=text, images=[RED], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == turn.context_ids
    logits = AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits[0, -1]
    assert (logits / 0.7).log_softmax(0)[turn.sampled_ids[0]].item() == pytest.approx(
        turn.logprobs[0], abs=1e-4
    )


def test_any_form_of_image_and_transparency_on_white(tiny, tmp_path):
    Image.new("RGBA", (20, 20)).save(file := tmp_path / "clear.png")
    url = "data:image/png;base64," + base64.b64encode(file.read_bytes()).decode()

    async def agent(task, chat):
        forms = [
            showing(file),
            showing({"bytes": file.read_bytes()}),
            showing({"url": url}, "image_url"),
        ]
        await chat.complete([*forms, {"role": "user", "content": "<image>"}])
        return 1

    [image] = set(episodes(tiny("vision"), agent, {})[0].turns[0].images)
    assert Image.open(io.BytesIO(image.png)).getcolors() == [(400, (255, 255, 255))]
    assert "model.vision is false" in episodes(tiny("vision"), agent, None)[0].failure.detail


def test_an_image_is_converted_once_unless_it_has_changed(tmp_path, monkeypatch):
    tokenizer = Mock(mark_id=0, ids=Mock(return_value=[5, 6]))
    vision, drawing, file = images.Vision(tokenizer, {}), RED.copy(), tmp_path / "screen.png"
    monkeypatch.setattr(images, "_png", convert := Mock(wraps=images._png))
    RED.save(file)
    first, again = (vision.separated([showing(drawing), showing(file)])[1] for _ in range(2))
    assert vision.expanded([0, 0], first) == vision.expanded([0, 0], again) == [5, 6, 5, 6]
    assert (convert.call_count, tokenizer.ids.call_count) == (2, 1)

    drawing.paste(BLUE)
    BLUE.save(file)
    changed = vision.separated([showing(drawing), showing(file)])[1]
    assert [Image.open(io.BytesIO(p.png)).getpixel((0, 0)) for p in changed] == [(0, 0, 255)] * 2
