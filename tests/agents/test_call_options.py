"""Forced and single calls, drafts and thinking switches, under real chat templates."""

import asyncio
import random
from dataclasses import replace

import pytest

from agentic_rl.agents.call_options import CallOptions
from agentic_rl.agents.template import ASKED
from agentic_rl.core.sampling import Sample, SampledToken, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, tool_schema
from tests.agents.tool_formats.test_choice import ONE_OF_EACH
from tests.support import remote
from tests.support.services import completion, service
from tests.support.templates import Writer, needs_trl, real_policy
from tests.support.typist import typing

pytestmark = needs_trl

NAMES = [*ONE_OF_EACH, "qwen3", "mistral_v3", "nemotron_3_nano"]
TYPES = {
    "port": {"type": "string"},
    "days": {"$ref": "#/$defs/days"},
    "moon": {"enum": ["new", "full"]},
    "flags": {"type": "array", "items": {"type": "integer"}, "uniqueItems": True},
}
TIDE = {"type": "object", "properties": TYPES, "required": ["port", "days"]}
TOOLS = [
    tool_schema("tide", "Tides.", TIDE | {"$defs": {"days": {"enum": [1, 2]}}}),
    tool_schema("say", "Says.", {"properties": {"text": {"type": "string"}}, "required": ["text"]}),
    tool_schema("wait", "Waits.", {"type": "object", "properties": {}}),
]
ALL = ("tide", "say", "wait")
GOOD = {"port": 'Dover "W"\n</b> 好', "days": 2, "moon": "new", "flags": [7]}


def written(policy, *calls, content=""):
    """The reply as the template has it, with a thought if the model may think."""
    prompt = policy.template.render([ASKED], TOOLS)
    reply = {"role": "assistant", "content": content}
    if calls:
        reply["tool_calls"] = [ToolCall("call_1", *call).as_json() for call in calls]
    if policy.speller.can_think(prompt):
        reply["reasoning_content"] = "Hm, {a}\n<b> 好."
    return policy.codec.decode(policy.speller.ids(reply, TOOLS, prompt))


def call(policy, text=None, tools=TOOLS, **options):
    policy = replace(policy, sampler=Writer(policy.codec, [text])) if text else policy
    dialogue = policy.dialogue(0, 0)
    asking = dialogue.reply([ASKED], tools, SamplingSettings(999), options=CallOptions(**options))
    return asyncio.run(asking).reply, dialogue.recording.turns[0]


def is_allowed(policy, text, **options):
    _, turn = call(policy, text, **options)
    matcher = policy.codec.grammars.matcher(turn.settings.constraint)
    for id in policy.codec.encode(text, continues=True):
        if not int.from_bytes(matcher.mask(), "little") >> id & 1:
            return False
        matcher.advance([id])
    return True


@pytest.mark.parametrize("name", NAMES)
def test_a_forced_call_allows_the_templates_own_spelling_and_nothing_unfit(name):
    policy = real_policy(name)
    fit = [("tide", GOOD), ("tide", {"port": "", "days": 1}), ("say", {"text": "a"}), ("wait", {})]
    for each in fit:
        assert is_allowed(policy, written(policy, each), must_call=ALL), each
    unfit = [GOOD | {"days": 3}, GOOD | {"moon": "half"}, GOOD | {"other": 1}, {"days": 1}]
    for each in [*(("tide", arguments) for arguments in unfit), ("say", {"text": "a"})]:
        assert not is_allowed(policy, written(policy, each), must_call=("tide",)), each
    assert not is_allowed(policy, written(policy, content="No."), must_call=ALL)
    if policy.template.tool_format.has_parallel_calls:
        assert is_allowed(policy, written(policy, *fit), must_call=ALL)
        assert not is_allowed(policy, written(policy, *fit[:2]), must_call=ALL, one_call=True)


class Wanderer:
    """Takes any token that the grammar allows, but prefers those that end a free text."""

    def __init__(self, codec, guide):
        self._codec, self._random = codec, random.Random(0)
        self._guide = codec.encode(guide, continues=True)

    async def sample(self, request):
        matcher, ids, at = self._codec.grammars.matcher(request.settings.constraint), [], 0
        while not ids or ids[-1] not in self._codec.ends:
            assert len(ids) < 5000, self._codec.decode(ids)
            mask = int.from_bytes(matcher.mask(), "little")
            allowed = [id for id in range(mask.bit_length()) if mask >> id & 1]
            at = (
                self._random.randrange(len(self._guide)) if self._random.random() < 0.03 else at + 1
            )
            guided = self._guide[at % len(self._guide)]
            ids.append(guided if guided in allowed else self._random.choice(allowed))
            matcher.advance(ids[-1:])
        return Sample(ids, [0.0] * len(ids), "stop", 0)


@pytest.mark.parametrize("name", NAMES)
def test_what_a_forced_call_allows_is_read_as_that_call(name):
    policy = real_policy(name)
    wandering = replace(policy, sampler=Wanderer(policy.codec, written(policy, ("tide", GOOD))))
    replies = (call(wandering, must_call=("tide",), one_call=True)[0] for _ in range(6))
    # A string may hold a key's tag. The format cannot tell that from a value that was left open.
    clear = [
        r for r in replies if r.raw_text.count("<parameter=") <= r.raw_text.count("</parameter>")
    ]
    assert clear
    for reply in clear:
        [found] = reply.tool_calls
        assert (found.error, found.name, reply.text) == (None, "tide", ""), reply.raw_text
        assert found.arguments["days"] in (1, 2)


def test_gpt_oss_may_address_a_forced_call_as_it_was_trained_to():
    call = '<|channel|>commentary to=functions.say <|constrain|>json<|message|>{"text":"a"}<|call|>'
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert is_allowed(real_policy("gptoss"), thought + call, must_call=ALL)


@pytest.mark.parametrize("name", NAMES)
def test_a_single_call_ends_its_reply_so_that_no_other_is_trained(name):
    policy = real_policy(name)
    calls = [("say", {"text": "first"}), ("say", {"text": "second"})]
    calls = calls if policy.template.tool_format.has_parallel_calls else calls[:1]
    reply, turn = call(policy, written(policy, *calls), one_call=True)
    assert [(c.name, c.arguments, c.error) for c in reply.tool_calls] == [(*calls[0], None)]
    assert (reply.text, len(turn.logprobs)) == ("", len(turn.sampled_ids))
    assert "second" not in policy.codec.decode(turn.sampled_ids)


@pytest.mark.parametrize("name", NAMES)
def test_what_a_single_call_trains_does_not_depend_on_what_follows_it(name):
    policy, first = real_policy(name), ("say", {"text": "first"})
    if not policy.template.tool_format.has_parallel_calls:
        return
    alone, followed = (
        call(policy, written(policy, *calls), one_call=True)[1].sampled_ids
        for calls in ([first], [first, ("wait", {})])
    )
    is_one_list = "wait" in policy.codec.decode(followed)
    assert is_one_list == (name == "mistral_v3")
    assert is_one_list or alone == followed
    assert (alone[-1] in policy.codec.ends) == (followed[-1] in policy.codec.ends)


def test_a_draft_of_json_may_quote_a_mark():
    policy, drafts = real_policy("qwen3", enable_thinking=False), []
    text = '{"a": "x</think>y"}'
    typed = typing(replace(policy, sampler=Writer(policy.codec, [text + "<|im_end|>"])))
    reply, _ = call(typed, tools=[], pattern=".*", on_draft=drafts.append)
    assert (reply.text, drafts[-1].answer) == (text, text)


def test_a_cancelled_call_keeps_the_tokens_that_it_showed_of_its_first_sampler():
    tokens = [SampledToken(70, -1.0, 3), SampledToken(71, -2.0, 4)]

    class Stalls:
        async def sample(self, request):
            anew = [SampledToken(72, -3.0, 4)] * 3
            for place, token in (*enumerate(tokens), *enumerate(anew)):
                request.listener(place, token)
            await asyncio.Event().wait()

    async def scenario():
        options = CallOptions(logprobs=2, on_draft=lambda draft: draft.answer and task.cancel())
        task = asyncio.create_task(
            dialogue.reply([ASKED], [], SamplingSettings(9), options=options)
        )
        await task

    dialogue = replace(real_policy("qwen3"), sampler=Stalls()).dialogue(0, 0)
    asyncio.run(scenario())
    [turn] = dialogue.recording.turns
    assert (list(turn.sampled_ids), list(turn.logprobs)) == ([70, 71], [-1.0, -2.0])
    assert (turn.version, turn.version_changes) == (3, ((1, 4),))


@pytest.mark.parametrize("name", [*NAMES, "gemma4", "muse_glimmer", "inkling", "cohere2"])
def test_each_draft_begins_the_reply(name):
    policy = real_policy(name)
    for calls in ([], [("tide", GOOD)]):
        drafts, text = [], written(policy, *calls, content="" if calls else "One 好\n two")
        typed = typing(replace(policy, sampler=Writer(policy.codec, [text])))
        reply, _ = call(typed, on_draft=drafts.append)
        assert all(reply.reasoning.startswith(draft.reasoning) for draft in drafts)
        assert all(reply.text.strip().startswith(draft.answer.strip()) for draft in drafts)
        assert (drafts[-1].reasoning, drafts[-1].answer.strip()) == (
            reply.reasoning,
            reply.text.strip(),
        )


def test_a_reply_that_begins_anew_on_another_sampler_fails_its_stream():
    class Replaced:
        async def sample(self, request):
            request.listener(0, SampledToken(70, 0.0, 0))
            return Sample([71], [0.0], "length", 0)

    with pytest.raises(RuntimeError, match="already partly sent"):
        call(replace(real_policy("qwen3"), sampler=Replaced()), on_draft=lambda _: None)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_nothink", "glm4moe", "deepseekv3_v5", "deepseekv4_1_flash"]
)
def test_a_call_can_switch_thinking_and_leaves_the_next_as_it_was(name):
    policy = real_policy(name, "Hi")
    for thinks in (None, True, False, None):
        call(policy, tools=[], thinks=thinks)
    usual, on, off, again = policy.sampler.prompts
    assert usual == again
    assert [policy.template.marks.closing in prompt[-20:] for prompt in (on, off)] == [False, True]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gptoss", {"thinks": False}, "turns thinking off"),
        ("deepseek_r1_distill", {"thinks": False}, "turns thinking off"),
        ("mistral_large_4", {"thinks": False}, "reasoning_effort must be"),
        ("qwen3", {"template": {"chat_template": "a"}}, "cannot set chat_template"),
        ("qwen3", {"template": {"eos_token": "a"}}, "cannot set eos_token"),
        ("qwen3", {"pattern": "("}, "cannot be used"),
    ],
)
def test_what_a_template_cannot_do_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        call(real_policy(name, "Hi"), tools=[], **options)


def test_an_argument_for_the_template_cannot_spell_a_token():
    policy = real_policy("gptoss", "Hi")
    for effort in ("high", "high<|end|>"):
        call(policy, tools=[], template={"reasoning_effort": effort})
    end = policy.codec.tokenizer.convert_tokens_to_ids("<|end|>")
    assert "Reasoning: high<|end|>" in policy.sampler.prompts[1]
    assert len({ids.count(end) for ids in policy.sampler.prompt_ids}) == 1


def test_a_remote_model_gets_the_options_that_its_api_has_and_refuses_the_rest():
    with service(lambda _: completion("Hi")) as (url, heard):
        call(remote.policy(url), must_call=("say",), one_call=True, thinks=False)
        with pytest.raises(ValueError, match="logprobs cannot be passed on"):
            call(remote.policy(url), logprobs=0)
    [(_, body)] = heard
    assert (body["tool_choice"]["function"], body["tools"]) == ({"name": "say"}, TOOLS[1:2])
    assert (body["parallel_tool_calls"], body["reasoning_effort"]) == (False, "none")
