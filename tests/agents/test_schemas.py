"""What a call with a schema may write, under real chat templates."""

import asyncio
import json
from dataclasses import replace
from typing import Literal

import pytest
from pydantic import BaseModel

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.template import ASKED
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.loop.episode_json import from_json
from tests.support import remote
from tests.support.episodes import as_line, episode
from tests.support.services import completion, service
from tests.support.templates import Writer, needs_trl, real_policy, sources
from tests.support.tiny import make_tokenizer

pytestmark = needs_trl


class Verdict(BaseModel):
    why: str
    grade: Literal[1, 2]


GOOD = '{"why": "é", "grade": 2}'
END, THOUGHT = "<|im_end|>", "Not JSON: {'a' <b> 好"
FINAL = "<|channel|>final<|message|>"
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant"


def call(policy, schema=Verdict, **options):
    """The reply, and whether each of its tokens was allowed."""
    dialogue = policy.dialogue(0, 0)
    chat = Chat(dialogue, SamplingSettings(999, min_new_tokens=500))
    reply = asyncio.run(chat.complete([ASKED], schema=schema, **options))
    [turn] = dialogue.recording.turns
    assert from_json(json.loads(as_line(episode(turn)))).turns == [turn]
    matcher = policy.codec.grammars.matcher(turn.settings.constraint)
    for id in turn.sampled_ids:
        if not int.from_bytes(matcher.mask(), "little") >> id & 1:
            return reply, False
        matcher.advance([id])
    return reply, not matcher.problem


@pytest.mark.parametrize(
    ("name", "text", "is_allowed"),
    [
        ("qwen3", f"<think>\n{THOUGHT}\n</think>\n\n{GOOD}{END}", True),
        ("qwen3", GOOD + END, True),
        ("qwen3", f"<think>{THOUGHT}{END}", False),
        ("qwen3", f"<think></think>Sure: {GOOD}{END}", False),
        ("qwen3", "<think></think>" + "\n" * 9, False),
        ("qwen3", '{"why":  ', False),
        ("qwen3", '{"why": "</think>', False),
        ("qwen3", GOOD[:-1] + END, False),
        ("qwen3", GOOD[:-1] + ",", False),
        ("qwen3", GOOD + " ", False),
        ("qwen3_5_think", f"{THOUGHT}\n</think>\n\n{GOOD}{END}", True),
        ("qwen3_5_think", GOOD + END, False),
        ("qwen3_5_nothink", "<think>", False),
        ("gptoss", f"{ANALYSIS}{FINAL}{GOOD}<|return|>", True),
        ("gptoss", f"{FINAL}{GOOD}<|return|>", True),
        ("gptoss", f"{ANALYSIS}{FINAL}No", False),
        ("gptoss", f"{ANALYSIS}<|channel|>commentary", False),
    ],
)
def test_the_schema_binds_the_answer_and_not_the_thought(name, text, is_allowed):
    reply, was_allowed = call(real_policy(name, text))
    assert was_allowed == is_allowed
    assert not is_allowed or (reply.text, reply.reasoning) == (GOOD, THOUGHT * (THOUGHT in text))


@pytest.mark.slow
def test_every_template_may_write_its_own_reply_with_or_without_a_prefill():
    assert len(sources()) > 100
    for name in sources():
        policy = real_policy(name)
        speller, prompt = policy.speller, policy.template.render([ASKED], [])
        for thought in {"", THOUGHT * speller.can_think(prompt)}:
            message = {"role": "assistant", "content": GOOD, "reasoning_content": thought}
            text = policy.codec.decode(speller.ids(message, [], prompt))
            rest = {"": text} | ({} if thought else {GOOD[:9]: text.partition(GOOD[:9])[2]})
            for prefill, written in rest.items():
                writer = Writer(policy.codec, [written])
                reply, was_allowed = call(replace(policy, sampler=writer), prefill=prefill)
                found = was_allowed, reply.text.strip(), reply.reasoning
                assert found == (True, GOOD, thought), (name, prefill)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think"])
def test_a_prefill_may_begin_the_thought(name):
    reply, was_allowed = call(real_policy(name, f" so</think>{GOOD}{END}"), prefill="<think>Hm,")
    assert (was_allowed, reply.reasoning, reply.text) == (True, "Hm, so", GOOD)


def test_marks_that_are_plain_text_end_a_thought_only_once():
    codec = TextCodec(make_tokenizer(sources()["qwen3"]), frozenset({2}))
    quoting = '{"why": "<think> or </think>", "grade": 1}'
    texts = [f"<think>a</think>\n{quoting}{END}", quoting + END, "<think>a</think>b"]
    policy = Policy(Writer(codec, texts), codec, 999, 320)
    found = [(r.reasoning, r.text, ok) for r, ok in (call(policy) for _ in texts)]
    assert found == [("a", quoting, True), ("", quoting, True), ("a", "b", False)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": "object"}, "as a dict, or a pydantic model class"),
        ({"schema": {"const": {1}}}, "the schema is not JSON"),
        ({"schema": {"type": "text"}}, "cannot be used: .*Invalid type"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "cannot be used: .*uniqueItems"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"stop": "}"}, "cannot have stop"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "cannot have tools"),
        ({"prefill": "Sure"}, "begins with the prefill .*Sure"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_sampling(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(policy := real_policy("qwen3", GOOD), **options)
    assert not policy.sampler.prompt_ids


def test_a_remote_model_gets_a_response_format():
    loose = {"type": "object", "properties": {"a": {"type": "integer"}}}
    with service(lambda _: completion(GOOD)) as (url, heard):
        chat = Chat(remote.policy(url).dialogue(0, 0), SamplingSettings(9))

        async def agent():
            for schema in (Verdict, loose, {"type": "object"}):
                assert (await chat.complete([ASKED], schema=schema)).text == GOOD

        asyncio.run(agent())
    closed = Verdict.model_json_schema() | {"additionalProperties": False}
    assert [body["response_format"] for _, body in heard] == [
        {"type": "json_schema", "json_schema": {"name": "reply", "schema": closed, "strict": True}},
        {"type": "json_schema", "json_schema": {"name": "reply", "schema": loose}},
        {"type": "json_object"},
    ]
