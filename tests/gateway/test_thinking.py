"""Each API's own field for a thought, and its prefill."""

import anthropic
import openai
import pytest

from tests.gateway.test_episodes import HI, ask, client, episode
from tests.support.sdk_agents import SDKS
from tests.support.templates import needs_trl, real_policy

pytestmark = needs_trl
THINKS = "Hm.\n</think>\n\nDone.<|im_end|>"
CALLS = (
    "Louder.\n</think>\n\n<tool_call>\n<function=shout>\n<parameter=text>\né\n</parameter>\n"
    "</function>\n</tool_call><|im_end|>"
)


def by_chat(chat, stream):
    response = ask(chat, stream=stream)
    message = next(iter(response)).choices[0].delta if stream else response.choices[0].message
    return message.reasoning_content, message.content


def by_responses(chat, stream):
    if stream:
        with client(chat).responses.stream(model="m", input="hi") as events:
            [thought] = [e.delta for e in events if e.type == "response.reasoning_text.delta"]
            return thought, events.get_final_response().output_text
    response = client(chat).responses.create(model="m", input="hi")
    return response.output[0].content[0].text, response.output_text


def by_messages(chat, stream):
    messages = client(chat, anthropic.Anthropic).messages
    request = {"model": "m", "messages": HI, "max_tokens": 99}
    if stream:
        with messages.stream(**request) as events:
            thought, text = events.get_final_message().content
    else:
        thought, text = messages.create(**request).content
    assert thought.signature
    return thought.thinking, text.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [by_chat, by_responses, by_messages])
def test_the_thought_comes_in_its_own_field(api, stream):
    def agent(task, chat):
        assert api(chat, stream) == ("Hm.", "Done.")
        assert api(chat, stream) == ("Cut at 7", "")
        return 1

    episode(agent, real_policy("qwen3_6", THINKS, "Cut at 7"))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("sdk", ["openai", "anthropic", "agents"])
def test_a_thought_that_is_sent_back_keeps_the_branch_unbroken(sdk, stream):
    async def agent(task, chat):
        return float(await SDKS[sdk]("hi", chat, stream) == "Done.")

    done = episode(agent, real_policy("qwen3_6", CALLS, THINKS))
    assert (done.reward, done.turns[1].parent) == (1, 0)


def test_a_thought_that_the_client_wrote_reaches_the_model():
    def agent(task, chat):
        for key in ("reasoning_content", "reasoning"):
            ask(chat, [*HI, {"role": "assistant", "content": "So.", key: "PONDER"}, *HI])
        thought = {"type": "reasoning", "id": "1", "summary": []}
        thought["content"] = [{"type": "reasoning_text", "text": "PONDER"}]
        items = [*HI, thought, {"role": "assistant", "content": "So."}, *HI]
        client(chat).responses.create(model="m", input=items)
        blocks = [{"type": "thinking", "thinking": "PONDER", "signature": ""}]
        blocks += [{"type": "text", "text": "So."}]
        messages = [*HI, {"role": "assistant", "content": blocks}, *HI]
        client(chat, anthropic.Anthropic).messages.create(
            model="m", messages=messages, max_tokens=9
        )
        return 1

    episode(agent, policy := real_policy("qwen3_8", THINKS))
    [prompt] = set(policy.sampler.prompts)
    assert "<think>\nPONDER\n</think>\n\nSo.<|im_end|>" in prompt


def test_a_last_message_of_the_assistants_is_continued_or_refused():
    begun = [*HI, {"role": "assistant", "content": "It is"}]

    def agent(task, chat):
        with pytest.raises(openai.BadRequestError, match="continue_final_message"):
            ask(chat, begun)
        with pytest.raises(openai.BadRequestError, match="use the field prefill"):
            client(chat).responses.create(model="m", input=begun)
        response = ask(chat, begun, extra_body={"continue_final_message": True})
        assert response.choices[0].message.content == " 7."
        messages = client(chat, anthropic.Anthropic).messages
        assert messages.create(model="m", messages=begun, max_tokens=9).content[0].text == " 7."
        return 1

    episode(agent, policy := real_policy("qwen3_6", " 7.<|im_end|>"))
    assert [prompt.endswith("</think>\n\nIt is") for prompt in policy.sampler.prompts] == [True] * 2


def test_what_the_model_would_not_read_gets_400():
    def agent(task, chat):
        legacy = {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}}
        for message, named in (
            (legacy, "function_call"),
            ({"role": "system", "content": "A"}, "'A'"),
        ):
            with pytest.raises(openai.BadRequestError, match=named):
                ask(chat, [*HI, message, *HI])
        return len(ask(chat).choices)

    episode(agent, real_policy("gptoss", "Hi<|return|>"))
