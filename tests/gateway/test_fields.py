"""Each field of the SDKs' request types changes the call, is refused by name, or is listed here."""

import ast
import base64
import importlib.util
import io
import json
import typing
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType

import openai
import PIL.Image
import pytest
from anthropic.types import message_count_tokens_params, message_create_params
from anthropic.types.beta import message_create_params as beta_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import input_token_count_params, response_create_params
from typing_extensions import get_type_hints, is_typeddict

from agentic_rl.agents.messages import normalised
from agentic_rl.gateway.anthropic_messages import Messages
from agentic_rl.gateway.openai_completions import ChatCompletion, TextCompletion
from agentic_rl.gateway.openai_responses import Response
from tests.gateway.test_episodes import HI, ask, client, episode
from tests.support.scripted import scripted_policy

# For the provider's billing, caching, storage and transport; or else docs/gateway.md says why.
SHARED = """
    seed user metadata service_tier store safety_identifier prompt_cache_key prompt_cache_retention
    prompt_cache_breakpoint include_obfuscation detail
"""
CHAT_INERT = f"""{SHARED} prediction prompt_cache_options json_schema.name json_schema.description
    json_schema.strict"""
RESPONSE_INERT = f"""{SHARED} stream_options storage_routing access_programs max_tool_calls
    prompt_cache_options.mode prompt_cache_options.ttl comparison_response_id reasoning.summary
    generate_summary format.name format.description format.strict defer_loading output_schema
    input.id input.status phase annotations content.logprobs encrypted_content input.execution
    function_call_output.name function_call_output.namespace
"""
MESSAGE_INERT = """
    metadata service_tier cache_control diagnostics inference_geo speed user_profile_id workspace_id
    betas billing_policy server_timeout_minutes fallback_credit_token citations signature display
    block_binding defer_loading eager_input_streaming
"""


def png(colour):
    PIL.Image.new("RGB", (1, 1), colour).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


URLS = [f"data:image/png;base64,{png(colour)}" for colour in ("red", "blue")]
TEXTS = {
    "arguments": ['{"a": 1}', '{"a": 2}'],
    "url": URLS,
    "image_url": URLS,
    "data": [png("red"), png("blue")],
}
OBJECTS = [{"type": "object"}, {"type": "object", "title": "y"}]
FUNCTIONS = [{"type": "function", "function": {"name": name}} for name in "xy"]
FLAT = [{"type": "function", "name": name} for name in "xy"]
CHAT = {"messages": HI, "tools": FUNCTIONS, "logprobs": True}
RESPONSE = {"input": HI, "tools": FLAT}
MESSAGE = {"messages": HI, "tools": [{"name": name, "input_schema": {}} for name in "xy"]}


@cache
def fields_of(kind):
    return get_type_hints(kind), get_type_hints(kind, include_extras=True)


def members(kind, listed=lambda value: value):
    """Each type that is no union or list, with what makes a value of `kind` from one of its own."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, UnionType):
        for argument in arguments:
            yield from members(argument, listed)
    elif origin in (list, Iterable, Sequence) or "SequenceNotStr" in str(origin):
        yield from members(arguments[0], lambda value: listed([value]))
    elif kind is not NoneType:
        yield kind, listed


def examples(kind, name):
    if is_typeddict(kind):
        return [least(kind)]
    if typing.get_origin(kind) is typing.Literal:
        return list(typing.get_args(kind))
    if name == "tools":  # of allowed_tools, which the SDK does not describe
        return FUNCTIONS if least.api is ChatCompletion else FLAT
    plain = {str: TEXTS.get(name, ["x", "y"]), bool: [True, False], int: [2, 3], float: [0.5, 0.25]}
    return plain.get(kind, OBJECTS)


def least(kind):
    """An object with the fields that it must have."""
    hints, marked = fields_of(kind)
    needed = (
        n for n in hints if "Required[" in str(marked[n])[:30] or n in ("image_url", "schema")
    )
    firsts = {name: next(members(hints[name]), None) for name in needed}
    found = {name: m[1](examples(m[0], name)[0]) for name, m in firsts.items() if m}
    return found | {"execution": "client"} if found.get("type") == "tool_search" else found


def outcome(api, body):
    """All that decides the answer, or the words of the refusal."""
    for key in body.keys() & {"messages", "input"}:  # so that none ends with the assistant's
        body = body | {key: body[key] + HI if isinstance(body[key], list) else body[key]}
    try:
        request = api.model_validate_json(json.dumps(body))
        call = request.whole_call()
        if isinstance(call.prompt, list):
            normalised(call.prompt)
    except ValueError as error:
        if not hasattr(error, "errors"):
            return str(error)
        said = [
            (e["loc"], e["msg"], e["type"] == "literal_error" and e["input"])
            for e in error.errors()
        ]
        return str(said)
    return call, request.stream, getattr(request, "stream_options", None)


def is_named(refusal, *names):
    is_about_role = "in a user message" in refusal or "only a user's message" in refusal
    is_there = any(isinstance(name, str) and name in refusal for name in names)
    return "is not known" not in refusal and (is_there or is_about_role)


def faults(api, kind, base, place, inert, path=("body",)):
    """What is wrong with the fields of this type, whose objects `place` puts into a request."""
    before = outcome(api, place(base))
    if isinstance(before, str):
        if not is_named(before, *path[-2:], base.get("type"), base.get("role")):
            yield f"{kind.__name__} is not refused by name: {before}"
        return
    # No tool of the provider's is offered, so its fields have nothing to change.
    for name, hint in () if base.get("type") == "web_search" else fields_of(kind)[0].items():
        is_listed = (
            name in inert or f"{path[-1]}.{name}" in inert or f"{base.get('type')}.{name}" in inert
        )
        ways = list(members(hint))
        values = [listed(value) for member, listed in ways for value in examples(member, name)]
        after = [outcome(api, place(base | {name: value})) for value in values]
        yield from (
            f"{kind.__name__}.{name} = {value!r:.80} is refused: {said}"
            for value, said in zip(values, after, strict=True)
            if isinstance(said, str) and (is_listed or not is_named(said, name, value, path[-1]))
        )
        nested = [(member, listed) for member, listed in ways if is_typeddict(member)]
        is_fixed = len(values) == 1 and name in ("type", "role")
        if values and not (is_listed or nested or is_fixed) and after == [before] * len(after):
            yield f"{kind.__name__}.{name}, under {path[-1]}, is ignored"
        for member, listed in () if is_listed else nested:

            def inside(value, name=name, listed=listed):
                return place(base | {name: listed(value)})

            yield from faults(api, member, least(member), inside, inert, (*path, name))


@pytest.mark.parametrize(
    ("api", "kind", "base", "inert"),
    [
        (ChatCompletion, chat_params.CompletionCreateParamsStreaming, CHAT, CHAT_INERT),
        (
            TextCompletion,
            completion_create_params.CompletionCreateParamsStreaming,
            {"prompt": "a"},
            SHARED,
        ),
        (Response, response_create_params.ResponseCreateParamsStreaming, RESPONSE, RESPONSE_INERT),
        (Response, input_token_count_params.InputTokenCountParams, RESPONSE, RESPONSE_INERT),
        (Messages, message_create_params.MessageCreateParamsStreaming, MESSAGE, MESSAGE_INERT),
        (Messages, beta_params.MessageCreateParamsStreaming, MESSAGE, MESSAGE_INERT),
        (Messages, message_count_tokens_params.MessageCountTokensParams, MESSAGE, MESSAGE_INERT),
    ],
    ids=["chat", "text", "responses", "input_tokens", "messages", "beta", "count_tokens"],
)
def test_no_field_of_an_sdk_slips_through(api, kind, base, inert):
    least.api = api
    assert not isinstance(outcome(api, base), str)
    found = sorted(set(faults(api, kind, base, lambda body: body, inert.split())))
    assert not found, "\n".join(found)


@pytest.mark.usefixtures("needs_vllm")
@pytest.mark.parametrize(
    ("api", "folder", "name", "base"),
    [
        (ChatCompletion, "chat_completion", "ChatCompletionRequest", CHAT),
        (TextCompletion, "completion", "CompletionRequest", {"prompt": "a"}),
    ],
)
def test_each_field_of_vllms_server_is_known(api, folder, name, base):
    """From its source, as importing that takes many seconds."""
    package = Path(importlib.util.find_spec("vllm").origin).parent
    tree = ast.parse((package / f"entrypoints/openai/{folder}/protocol.py").read_text())
    [request] = (node for node in tree.body if getattr(node, "name", "") == name)
    names = [node.target.id for node in request.body if isinstance(node, ast.AnnAssign)]
    public = [name for name in names if not name.startswith("_")]
    assert len(public) > 30
    assert [n for n in public if "is not known" in str(outcome(api, base | {n: "x"}))] == []


def test_an_unknown_field_is_refused_by_name_unless_it_is_empty_or_the_user_lists_it():
    def agent(task, chat):
        with pytest.raises(openai.BadRequestError, match=r"'novelty' is not known.*ignore_fields"):
            ask(chat, extra_body={"novelty": 1})
        with pytest.raises(openai.BadRequestError, match=r"content\.0\.text: .*'shade'"):
            ask(chat, [{"role": "user", "content": [{"type": "text", "text": "a", "shade": 1}]}])
        parts = [{"type": "text", "text": "a", "trace": 1}]
        listed = {"novelty": None, "trace": 1, "echo": False, "min_p": 0.5}
        return len(ask(chat, [{"role": "user", "content": parts}], extra_body=listed).choices)

    done = episode(agent, scripted_policy(), ignore_fields=("trace", "min_p"))
    assert (done.metrics, done.turns[0].settings.min_p) == ({"refused_calls": 2}, 0)


def test_a_call_of_a_route_that_is_missing_counts_as_refused():
    def agent(task, chat):
        with pytest.raises(openai.NotFoundError, match="no POST /v1/embeddings"):
            client(chat).embeddings.create(model="m", input="a")
        with pytest.raises(openai.NotFoundError):
            client(chat).files.list()
        return len(ask(chat).choices)

    assert episode(agent, scripted_policy()).metrics == {"refused_calls": 1}
