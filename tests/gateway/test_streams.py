"""Replies reach each SDK while they are sampled, and add up to what it would get at once."""

import asyncio
from dataclasses import replace

import anthropic
import openai
import pytest

from agentic_rl.core.sampling import Sample, SampledToken
from agentic_rl.gateway import stream as streams
from tests.gateway.test_episodes import CALLS, HI, SHOUT, ask, client, episode, episodes
from tests.gateway.test_online import served
from tests.support.local import make_sampler
from tests.support.scripted import scripted_policy
from tests.support.sdk_agents import PARAMETERS, SDKS
from tests.support.templates import needs_trl, real_policy
from tests.support.tiny import HERMES
from tests.support.typist import typing

pytestmark = [needs_trl, pytest.mark.filterwarnings("ignore:deprecated")]


def by_chat(chat, **options):
    with ask(chat, stream=True, tools=SHOUT, **options) as chunks:
        for chunk in chunks:
            delta = chunk.choices[0].delta
            calls = [call.function.arguments for call in delta.tool_calls or ()]
            yield getattr(delta, "reasoning_content", ""), delta.content or "", calls


def by_responses(chat):
    tools = [{"type": "function", "name": "shout", "parameters": PARAMETERS}]
    with client(chat).responses.stream(model="m", input="hi", tools=tools) as events:
        for event in events:
            said = {event.type.split(".")[-2]: getattr(event, "delta", "")}
            calls = list(filter(None, [said.get("function_call_arguments")]))
            yield said.get("reasoning_text", ""), said.get("output_text", ""), calls


def by_messages(chat):
    tools = [{"name": "shout", "input_schema": PARAMETERS}]
    messages = client(chat, anthropic.Anthropic).messages
    with messages.stream(model="m", messages=HI, max_tokens=999, tools=tools) as events:
        for event in events:
            said = vars(event.delta) if event.type == "content_block_delta" else {}
            calls = list(filter(None, [said.get("partial_json")]))
            yield said.get("thinking", ""), said.get("text", ""), calls


def by_text(chat):
    with client(chat).completions.create(model="m", prompt="hi", stream=True) as chunks:
        yield from (("", chunk.choices[0].text, []) for chunk in chunks)


def added_up(pieces):
    thoughts, texts, calls = zip(*pieces, strict=True)
    return "".join(thoughts), "".join(texts), [call for some in calls for call in some]


CHATS = [by_chat, by_responses, by_messages]


@pytest.mark.parametrize("api", [*CHATS, by_text])
def test_the_client_has_the_text_before_the_reply_ends(api):
    policy = typing(real_policy("qwen3", "<think>\nHm 好.\n</think>\n\nOne\ntwo<|im_end|>"), True)

    def agent(task, chat):
        pieces = []
        for piece in api(chat):
            pieces.append(piece)
            if added_up(pieces)[1].endswith("two"):
                policy.sampler.released.set()
        whole = ("", "<think>\nHm 好.\n</think>\n\nOne\ntwo", [])
        return added_up(pieces) == (whole if api is by_text else ("Hm 好.", "One\ntwo", []))

    assert episode(agent, policy).reward == 1


@pytest.mark.parametrize("api", CHATS)
@pytest.mark.parametrize("hangs_up", [True, False], ids=["hangs up", "returns"])
def test_a_stream_that_the_agent_leaves_is_stopped_and_trained_as_far_as_it_was_sent(api, hangs_up):
    policy, streams = typing(real_policy("qwen3", "Act. More<|im_end|>"), holds=True), []

    def agent(task, chat):
        streams.append(pieces := api(chat))
        text = ""
        while text != "Act. More":
            text += next(pieces)[1]
        if hangs_up:
            pieces.close()
            assert policy.sampler.cancelled.wait(30)
        return 1

    done = episode(agent, policy)
    streams[0].close()
    [turn] = done.turns
    assert (policy.codec.decode(turn.sampled_ids), turn.is_trainable) == ("Act. More", True)
    assert (done.status, done.metrics["abandoned_streams"]) == ("ok", 1)


def test_a_left_stream_gets_its_credit_and_trains_no_call_that_was_held_back():
    text = 'Act.\n<tool_call>\n{"name": "shout", "arguments": {"text": "hi"}}<|im_end|>'
    policy, streams = typing(real_policy("qwen3", text), holds=True), []

    def agent(task, chat):
        streams.append(pieces := by_chat(chat))
        said = ""
        while said != "Act.":
            said += next(pieces)[1]
        chat.credit(2)
        assert policy.sampler.typed.wait(30)
        return 2

    [turn] = episode(agent, policy).turns
    streams[0].close()
    assert turn.reward == 2
    assert "shout" not in policy.codec.decode(turn.sampled_ids)


def test_a_stream_whose_text_turns_out_to_be_a_thought_is_counted():
    def agent(task, chat):
        return [added_up(by_chat(chat))[1] for _ in range(2)] == ["Hm\n\n7", "8"]

    done = episode(agent, typing(real_policy("qwen3", "Hm</think>7<|im_end|>", "8<|im_end|>")))
    assert (done.reward, done.metrics["diverged_streams"]) == (1, 1)


def test_a_stop_token_is_trained_but_not_shown():
    class Stopping:
        async def sample(self, request):
            return Sample(ids, [0.0] * len(ids), "stop", 0)

    def agent(task, chat):
        body = {"extra_body": {"stop_token_ids": ids[-1:]}}
        raw = client(chat).completions.create(model="m", prompt="hi", **body).choices[0].text
        plain = ask(chat, **body).choices[0].message.content
        return raw == plain == added_up(by_chat(chat, **body))[1] == "One"

    policy = real_policy("qwen3")
    ids = policy.codec.encode("One;", continues=True)
    done = episode(agent, typing(replace(policy, sampler=Stopping())))
    assert (done.reward, [list(turn.sampled_ids) for turn in done.turns]) == (1, [ids] * 3)


@pytest.mark.parametrize("path", ["/chat/completions", "/responses", "/messages"])
def test_a_stream_that_waits_gets_events_with_data(path, monkeypatch):
    monkeypatch.setattr(streams, "KEEP_ALIVE_S", 0.002)
    policy = typing(real_policy("qwen3", "<|im_end|>"), holds=True)

    def agent(task, chat):
        body = {"input" if path == "/responses" else "messages": HI, "stream": True}
        events = client(chat).post(
            path, body=body, cast_to=object, stream=True, stream_cls=openai.Stream[object]
        )
        for count, _ in enumerate(events):
            if count == 9:
                policy.sampler.released.set()
        return count > 9

    assert episode(agent, policy).reward == 1


@pytest.mark.parametrize("api", CHATS)
def test_a_refusal_keeps_its_status_and_a_later_failure_is_an_event(api):
    class Breaks:
        async def sample(self, request):
            request.listener(0, SampledToken(70, 0.0, 0))
            while not agent.has_text:
                await asyncio.sleep(0.002)
            raise RuntimeError("broken")

    def agent(task, chat):
        with pytest.raises((openai.APIError, anthropic.APIError), match="broken"):  # noqa: PT012
            for _, text, _ in api(chat):
                agent.has_text |= bool(text)
        agent.has_raised = True
        return 1

    def overflows(task, chat):
        with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match="context"):
            list(api(chat))
        overflows.has_raised = True

    agent.has_text = False
    [done] = episodes(agent, replace(real_policy("qwen3"), sampler=Breaks()))
    episodes(overflows, replace(real_policy("qwen3"), context_tokens=9))
    assert (agent.has_raised, overflows.has_raised) == (True, True)
    assert (done.failure.cause, done.turns) == ("RuntimeError", [])


@pytest.mark.parametrize("api", CHATS)
def test_a_repair_follows_what_was_sent_and_its_broken_call_never_is(api):
    def agent(task, chat):
        return added_up(api(chat)) == ("", "First.\n\nWell.", ['{"text": "é"}'])

    replies = ("First.<tool_call>{oops}</tool_call>", CALLS[HERMES])
    done = episode(agent, typing(scripted_policy(*replies, template=HERMES, context_tokens=2048)))
    assert (done.reward, [turn.is_trainable for turn in done.turns]) == (1, [False, True])


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("a <tool b STO c STOP d<|im_end|>", {"stop": "STOP"}),
        (" a <thi b \n<|im_end|>", {}),
        ("<think>cut off </thi", {}),
        ("<think>\n<tool_call>\n</think>\n\n7<|im_end|>", {}),
        (" 7.<|im_end|>", {"extra_body": {"prefill": "It is"}}),
        ("a <tool_call>{broken<|im_end|>", {}),
    ],
)
def test_a_stream_adds_up_to_the_plain_answer(text, options):
    def agent(task, chat):
        plain = ask(chat, tools=SHOUT, **options).choices[0].message
        thought = getattr(plain, "reasoning_content", "")
        assert added_up(by_chat(chat, **options)) == (thought, plain.content, [])
        return 1

    episode(agent, typing(real_policy("qwen3", text)), repairs=0)


def test_each_of_several_choices_has_its_own_chunks():
    def agent(task, chat):
        with client(chat).chat.completions.stream(model="m", messages=HI, n=2) as events:
            messages = [choice.message for choice in events.get_final_completion().choices]
        return [(m.role, m.content) for m in messages] == [
            ("assistant", "one"),
            ("assistant", "two"),
        ]

    assert episode(agent, typing(scripted_policy("one", "two"))).reward == 1


@pytest.mark.parametrize("sdk", SDKS)
def test_text_that_was_streamed_beside_a_call_keeps_the_branch_unbroken(sdk):
    async def agent(task, chat):
        return float(await SDKS[sdk]("hi", chat, True) == "Done.")

    policy = scripted_policy(" " + CALLS[HERMES], "Done.", template=HERMES, context_tokens=2048)
    done = episode(agent, typing(policy))
    assert (done.reward, done.turns[1].parent) == (1, 0)


@pytest.mark.slow
def test_a_served_stream_goes_on_after_a_pause_and_can_be_rated(tiny, tmp_path):
    sampler = make_sampler(tiny())

    async def work(client, feed):
        feed.admit(1)
        asked = {"max_tokens": 300, "extra_body": {"min_tokens": 300}, "stream": True}
        texts = []
        async for chunk in await client.completions.create(model="m", prompt="hi", **asked):
            texts += filter(None, [chunk.choices[0].text])
            if len(texts) == 1 and not hasattr(work, "was_under_way"):
                await sampler.pause()
                work.was_under_way = bool(sampler._pending)
                await sampler.wake()
        await feed.rate(chunk.id, 1.0)
        return "".join(texts), await feed.take()

    policy = replace(scripted_policy(context_tokens=2048), sampler=sampler)
    text, [group] = served(policy, tmp_path, work)
    assert work.was_under_way
    assert text == policy.codec.decode(list(group.episodes[0].turns[0].sampled_ids))
