"""Each provider's refusal, in its own words, against a server that applies the rule."""

import asyncio

import pytest

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.errors import UserError
from tests.support.remote import HI, ask, policy, tool_call
from tests.support.services import completion, refusal, service

CONTEXT = 16384
MOST = "This model's maximum context length is 16384 tokens"
OVERFLOWS = {
    "openai": MOST + ". However, you requested {total} tokens ({prompt} in the messages, {limit} "
    "in the completion).",
    "openrouter": MOST + ". However, you requested about {total} tokens ({prompt} of text input)",
    "sglang": "Requested token count exceeds the model's maximum context length of 16384 tokens. "
    "You requested a total of {total} tokens",
    "older vllm": "'max_tokens' or 'max_completion_tokens' is too large: {limit}. " + MOST + " and "
    "your request has {prompt} input tokens",
    "vllm": MOST + ". However, you requested {limit} output tokens and your prompt contains at "
    "least {least} input tokens, for a total of at least 16385 tokens.",
    "anthropic": "input length and `max_tokens` exceed context limit: {prompt} + {limit} > 16384",
}


def with_context(wording, prompt):
    """Its reply says how many tokens it was allowed."""

    def answer(body):
        limit = body.get("max_tokens", max(1, CONTEXT - prompt))
        if prompt + limit <= CONTEXT:
            return completion(str(limit), "length")
        counts = {"total": prompt + limit, "least": CONTEXT - limit + 1}
        return refusal(400, OVERFLOWS[wording].format(prompt=prompt, limit=limit, **counts))

    return answer


@pytest.mark.parametrize("wording", OVERFLOWS)
def test_a_prompt_that_fits_gets_all_the_room_that_is_left(wording):
    with service(with_context(wording, 9000)) as (url, heard):
        dialogue = policy(url).dialogue(0, 0)
        exchange = asyncio.run(dialogue.reply(HI, [], SamplingSettings(8192)))
    assert (exchange.reply.text, len(heard)) == ("7384", 2)
    assert dialogue.recording.ran_out_of_context


@pytest.mark.parametrize("wording", OVERFLOWS)
@pytest.mark.parametrize("prompt", [CONTEXT, 20000])
def test_a_prompt_that_does_not_fit_is_a_full_context(wording, prompt):
    with service(with_context(wording, prompt)) as (url, heard), pytest.raises(ContextFullError):
        ask(policy(url), limit=8192)
    assert len(heard) <= 2


def test_a_text_to_continue_always_has_a_limit():
    with service(with_context("vllm", 9000)) as (url, heard):
        asyncio.run(policy(url).dialogue(0, 0).continuation("1, 2,", SamplingSettings(8192)))
    assert [body["max_tokens"] for _, body in heard] == [8192, 4096]


@pytest.mark.parametrize(
    "said",
    [
        "<400> InternalError.Algo.InvalidParameter: Range of max_tokens should be [1, 8192]",
        "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]",
        "max_tokens is too large: 32768. This model supports at most 8192 completion tokens",
        "`max_tokens` must be less than or equal to `8192`",
        "max_tokens: 32768 > 8192, which is the maximum allowed number of output tokens",
    ],
)
def test_a_models_cap_is_learned_once(said):
    with service(lambda b: refusal(400, said) if b["max_tokens"] > 8192 else completion("a")) as (
        url,
        heard,
    ):
        model = policy(url)
        ask(model, limit=32768), ask(model, limit=32768), ask(model, limit=5)
    assert [body["max_tokens"] for _, body in heard] == [32768, 8192, 8192, 5]


def test_a_limit_over_a_minutes_allowance_is_lowered_instead_of_retried():
    said = "Request too large for m on tokens per min (TPM): Limit 30000, Requested 33000. Reduce"
    answers = iter([refusal(429, said), completion("a")])
    with service(lambda _: next(answers)) as (url, heard):
        ask(policy(url), limit=32768)
    assert heard[1][1]["max_tokens"] == 29768


@pytest.mark.parametrize(
    "said",
    [
        "Unsupported value: 'temperature' does not support 0 with this model. Only the default (1)",
        "Unsupported parameter: 'temperature' is not supported with this model.",
        "invalid temperature: only 1 is allowed for this model",
        "`temperature` is deprecated for this model.",
    ],
)
def test_a_reasoning_model_gets_its_own_temperature_and_name_for_the_limit(said, warnings):
    def answer(body):
        if "max_tokens" in body:
            return refusal(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'")
        return refusal(400, said) if "temperature" in body else completion("a")

    with service(answer) as (url, heard):
        model = policy(url, max_attempts=1)
        ask(model, temperature=0, top_p=0.5), ask(model, temperature=0, top_p=0.5)
    assert len(heard) == 4
    assert heard[-1][1] == {"model": "m", "messages": HI, "max_completion_tokens": 9, "top_p": 0.5}
    assert ["does not take this temperature" in warning for warning in warnings] == [True]


def test_thinking_is_turned_off_where_it_must_be_unless_the_user_turned_it_on(warnings):
    said = "parameter.enable_thinking must be set to false for non-streaming calls"
    with service(
        lambda b: refusal(400, said) if b.get("enable_thinking", True) else completion("a")
    ) as (url, heard):
        ask(policy(url, extra_body={"top_k": 20}))
        assert (heard[-1][1]["top_k"], len(warnings)) == (20, 1)
        with pytest.raises(UserError, match="enable_thinking"):
            ask(policy(url, extra_body={"enable_thinking": True}))


def test_an_agents_own_examples_get_the_blank_state_that_a_provider_demands():
    def answer(body):
        if "reasoning_content" not in (example := body["messages"][1]):
            return refusal(400, "The `reasoning_content` in the thinking mode must be passed back")
        if "extra_content" not in example["tool_calls"][0]:
            return refusal(
                400, "Function call is missing a thought_signature in functionCall parts"
            )
        return completion("a")

    example = {"role": "assistant", "content": "", "tool_calls": [tool_call()]}
    with service(answer) as (url, _):
        asking = policy(url).dialogue(0, 0).reply([*HI, example, *HI], [], SamplingSettings(9))
        assert asyncio.run(asking).reply.text == "a"
