import base64
import io
from dataclasses import replace

import anthropic
import openai
import pytest
from PIL import Image

from agentic_rl.chat_models import PolicySettings
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.episode import Turn
from agentic_rl.core.sampling import Sample, SamplingSettings
from agentic_rl.gateway.online import _last_alone
from agentic_rl.models.config import ModelConfig
from tests.gateway.test_episodes import ask, client, episode
from tests.support.local import make_sampler
from tests.support.tiny import VOCABULARY

WHAT = {"type": "text", "text": "what"}


def encoded(format="PNG"):
    Image.new("RGB", (20, 20), "red").save(file := io.BytesIO(), format)
    return base64.b64encode(file.getvalue()).decode()


def linked(url):
    return {"type": "image_url", "image_url": {"url": url}}


def saying(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


RED = f"data:image/png;base64,{encoded()}"


@pytest.fixture(scope="module")
def policy(tiny):
    keys, folder = ModelConfig(path="", tool_format="tags", vision=True), tiny("vision")
    return PolicySettings(keys, 512, VOCABULARY, TemplateChoice()).open(
        folder, make_sampler(folder)
    )


@pytest.mark.slow
def test_each_api_gives_the_model_what_chat_does(policy):
    def agent(task, chat):
        ask(chat, saying(linked(RED), WHAT))
        shown = {"type": "input_image", "image_url": RED}, WHAT | {"type": "input_text"}
        client(chat).responses.create(model="m", input=saying(*shown))
        source = {"type": "base64", "media_type": "image/png", "data": encoded()}
        claude = client(chat, anthropic.Anthropic, base_url=chat.base_url.removesuffix("/v1"))
        shown = {"type": "image", "source": source}, WHAT
        claude.messages.create(model="m", max_tokens=4, messages=saying(*shown))
        return 1

    async def directly(task, chat):
        await chat.complete(saying({"type": "image", "image": base64.b64decode(encoded())}, WHAT))
        return 1

    [usual], turns = (episode(each, policy).turns for each in (directly, agent))
    assert len(usual.images) == 1
    assert [(t.context_ids, t.images) for t in turns] == [(usual.context_ids, usual.images)] * 3


@pytest.mark.slow
def test_an_image_that_is_not_in_the_request_or_is_broken_is_refused(policy, tmp_path):
    (file := tmp_path / "red.png").write_bytes(base64.b64decode(encoded()))
    refused = [
        (saying(linked(str(file))), "in the request"),
        (saying({"type": "image", "path": str(file)}), "in the request"),
        (saying(linked(RED[:-40])), "cannot be read"),
        (saying(linked(f"data:image/png;base64,{encoded('TIFF')}")), "cannot be read"),
        (saying(linked(RED), role="system") + saying(WHAT), "only a user's message"),
    ]

    def agent(task, chat):
        for messages, reason in refused:
            with pytest.raises(openai.BadRequestError, match=reason):
                ask(chat, messages)
        ask(chat, saying(linked(RED) | {"image": str(tmp_path / "absent.png")}))
        return 1

    assert episode(agent, policy).reward == 1


def test_a_served_reply_keeps_the_images_from_before_a_repair():
    sample, settings = Sample([5], [0.0], "stop", 0), SamplingSettings(1)
    turns = [Turn.of(sample, parent, [3], settings, {}) for parent in (None, 0)]
    turns[0] = replace(turns[0], images=("red",))
    assert _last_alone(turns).images == ("red",)
