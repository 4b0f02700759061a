"""The formats against the models' own chat templates, as the trl package ships them."""

# ruff: noqa: RUF001
import asyncio
import importlib.util
import json
from pathlib import Path
from typing import Literal, get_args

import pytest

from agentic_rl import use_tools
from agentic_rl.agents.messages import normalised
from agentic_rl.agents.text import TextCodec
from agentic_rl.agents.tool_formats.choice import FORMATS, choose_format
from agentic_rl.agents.tool_formats.tags import Tags
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools.tool import as_tool
from tests.support.tiny import CHATML, HERMES, make_tokenizer

TRL = importlib.util.find_spec("trl")
TEMPLATES = Path(TRL.origin).parent / "chat_templates" if TRL else None
FAMILIES = {
    "hermes": "qwen2_5 qwen2_5_base qwen2_5_v2 qwen3 qwen3_v2 qwen3_vl qwen3_*_2507*",
    "qwen_xml": "qwen3_coder* qwen3_[568]* nemotron_3*",
    "glm": "glm* laguna*",
    "deepseek": "deepseekv3 deepseekv3_v[2456] deepseekv4*",
    "harmony": "gptoss",
    "mistral": "mistral_large* mistral_medium*",
    "llama": "llama3_1 llama3_2",
}
ONE_OF_EACH = [
    *("qwen2_5", "qwen3_coder_v2", "qwen3_5_think", "glm4moe", "glm5_3", "deepseekv3"),
    *("deepseekv3_v5", "deepseekv4_1_flash", "gptoss", "mistral_large_4", "llama3_1", "gemma3"),
]
CALLS_BEGIN = "<｜tool▁calls▁begin｜>"


def say(text: str) -> str: ...
def tide(port: str, days: Literal[1, 2] = 1, local: bool = False, moons: list[str] | None = None):
    """Gives the tide."""


TOOLS = [as_tool(tide).schema, as_tool(say).schema]
QUESTION = {"role": "user", "content": "When?"}


def codec_of(template, tokens=()):
    tokenizer = make_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>"})
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    return TextCodec(tokenizer, frozenset({tokenizer.eos_token_id}))


def real(name, tokens=()):
    if not TEMPLATES:
        pytest.skip("trl is not installed")
    return codec_of((TEMPLATES / f"{name}.jinja").read_text(), tokens)


def calling(*calls, **others):
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [c.as_json() for c in calls],
    } | others


def rendered(codec, messages, tools=TOOLS, asks=True):
    messages, tools = choose_format("auto", codec).prompt(messages, tools, codec.escape)
    return codec.render(codec.escape(messages), tools, asks=asks)


def test_the_config_names_every_format():
    names = get_args(ModelConfig.model_fields["tool_format"].annotation)
    assert set(names) == {"auto", *(format.name for format in FORMATS)}


@pytest.mark.slow
@pytest.mark.skipif(not TEMPLATES, reason="trl is not installed")
def test_auto_finds_each_familys_format_and_takes_tags_for_the_rest():
    expected = {file.stem: "tags" for file in TEMPLATES.glob("*.jinja")}
    for name, patterns in FAMILIES.items():
        for pattern in patterns.split():
            expected |= {file.stem: name for file in TEMPLATES.glob(f"{pattern}.jinja")}
    expected = {stem: name for stem, name in expected.items() if "_training" not in stem}
    assert {stem: choose_format("auto", real(stem)).name for stem in expected} == expected


@pytest.mark.parametrize(
    ("template", "name", "right"),
    [
        ("qwen3_5_think", "hermes", "qwen_xml"),
        ("qwen3_5_think", "llama", "qwen_xml"),
        ("qwen3_coder", "hermes", "qwen_xml"),
        ("glm4moe", "hermes", "glm"),
        ("gptoss", "hermes", "harmony"),
        ("mistral_large_4", "hermes", "mistral"),
        ("qwen2_5", "llama", "hermes"),
        ("qwen2_5", "glm", "hermes"),
        ("gemma3", "hermes", "tags"),
    ],
)
def test_a_named_format_that_the_template_does_not_write_is_an_error(template, name, right):
    with pytest.raises(UserError, match=f"is {name}, but .* auto, which takes {right} "):
        choose_format(name, real(template))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("{{ tools | tojson }}", "", "leaves a tool's schema out"),
        ("{{ tools | tojson }}", "{{ tools[0].function.description }}", "a tool's schema out"),
        ("{{ m.content }}", "{{ m.content if m.role != 'tool' }}", "leaves a tool's result out"),
        ("in m.tool_calls", "in m.tool_calls if not add_generation_prompt", "an earlier call out"),
        ("call.function |", "{'name': call.function.name} |", "does not write a call"),
        ("call.function | tojson", "raise_exception('no tools')", r"fails .*\(no tools\)"),
    ],
)
def test_a_template_that_loses_something_gets_tags_or_is_refused(old, new, cause):
    codec = codec_of(HERMES.replace(old, new))
    assert choose_format("auto", codec).name == "tags"
    with pytest.raises(UserError, match=cause):
        choose_format("hermes", codec)


def test_a_template_may_need_arguments_as_text():
    spelling = (
        """'{"name": "' + call.function.name + '", "arguments": ' + call.function.arguments + '}'"""
    )
    format = choose_format("auto", codec_of(HERMES.replace("call.function | tojson", spelling)))
    assert (format.name, format.arguments_as_text) == ("hermes", True)


@pytest.mark.parametrize("template", ONE_OF_EACH[:-1])
def test_what_the_template_writes_is_read_back_with_its_types(template):
    codec, arguments = real(template), {"port": " 7\n", "days": 2, "local": True, "moons": ["it's"]}
    format = choose_format("auto", codec)
    calls = [ToolCall("a", "tide", arguments), ToolCall("b", "tide", {"port": "", "moons": None})]
    calls = calls[:1] if format.one_call_a_turn else calls
    text = codec.render([QUESTION, format.with_calls(calling(), calls)], None, asks=False)
    reply = text.partition("When?")[2].rpartition("<|end_header_id|>")[2].strip()
    reply = reply.removesuffix("<|im_end|>").removesuffix("<|eot_id|>")
    found = format.parse(reply, TOOLS, "id")[1]
    assert [(c.name, c.arguments, c.error) for c in found] == [
        (c.name, c.arguments, None) for c in calls
    ]


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_two_rounds_of_calls_reach_the_prompt_whole_and_in_order(template):
    a, b, c = (ToolCall(f"call_{n}", "tide", {"port": f"Port{n}"}) for n in "ABC")
    nameless = ToolCall("call_D", "", {})  # as a malformed call is stored
    messages = [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        *(calling(a, b, content="Looking."), b.result("TideB"), a.result("TideA")),
        *(calling(c), c.result("TideC"), calling(nameless), nameless.result("Error: broken")),
    ]
    text = rendered(real(template), normalised(messages))
    assert all(word in text for word in ("Be brief.", "Gives the tide.", "moons", "Error: broken"))
    for order in ("Looking. PortA PortB PortC", "PortA TideA TideB PortC TideC"):
        places = [text.index(word) for word in order.split()]
        assert places == sorted(places)


@pytest.mark.parametrize("template", ONE_OF_EACH)
def test_a_tool_needs_only_a_name(template):
    assert "wave_hello" in rendered(real(template), [QUESTION], [{"name": "wave_hello"}])


@pytest.mark.parametrize("template", ["deepseekv3_v2", "deepseekv3_v4", "deepseekv3_v5"])
def test_deepseek_calls_are_spelled_as_its_sound_templates_spell_them(template):
    codec, calls = real(template), [ToolCall(n, "tide", {"port": n}) for n in "AB"]
    messages = [QUESTION, calling(*calls, content="So."), *(c.result("low") for c in calls)]
    assert rendered(codec, messages, []) == codec.render(messages, None)


@pytest.mark.parametrize(
    ("template", "token", "count"),
    [("deepseekv3", CALLS_BEGIN, 2), ("llama3_1", "<|python_tag|>", 1), ("gptoss", "<|call|>", 1)],
)
def test_markers_that_we_write_are_tokens_and_those_in_any_text_are_not(template, token, count):
    codec, call = real(template, [token]), ToolCall("1", "tide", {"port": token})
    messages = [
        {"role": "system", "content": token},
        *(QUESTION, calling(call, content=token, thinking=token), call.result(token)),
    ]
    text = rendered(codec, messages, [{"name": "tide", "description": token}])
    ids = codec.encode(text, continues=False)
    assert ids.count(codec.tokenizer.convert_tokens_to_ids(token)) == count


def test_harmony_writes_text_between_a_thought_and_a_call_as_commentary():
    call = ToolCall("1", "say", {"text": "a"})
    text = rendered(real("gptoss"), [QUESTION, calling(call, content="So.", thinking="Hm.")])
    assert (
        "analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So." in text
    )


def test_parallel_calls_without_results_are_refused_where_a_turn_has_one_call():
    calls = [ToolCall(n, "say", {"text": n}) for n in "AB"]
    with pytest.raises(ValueError, match="one tool call a turn"):
        rendered(real("gptoss"), [QUESTION, calling(*calls)], asks=False)


def test_an_earlier_call_whose_arguments_would_be_lost_is_refused():
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "say", "arguments": "{a"}}]}
    with pytest.raises(ValueError, match="earlier call of say, the arguments are not valid JSON"):
        rendered(codec_of(HERMES), [QUESTION, broken])


def test_older_mistral_templates_get_ids_of_nine_characters():
    nine = "{% if ID | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    template = CHATML.replace(
        "{{ m.content }}",
        "{% if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}"
        + nine.replace("ID", "c.id")
        + "{{ dict(c.function, id=c.id) | tojson }}{{ ', ' if not loop.last }}{% endfor %}]"
        "{% elif m.role == 'tool' %}"
        + nine.replace("ID", "m.tool_call_id")
        + "{{ m.tool_call_id }}: {{ m.content }}{% else %}{{ m.content }}{% endif %}",
    )
    codec, own = codec_of(template), {"name": "say", "arguments": {"text": "a"}, "id": "a1B2c3D4e"}
    _, [call] = choose_format("mistral", codec).parse(
        f"[TOOL_CALLS]{json.dumps([own])}", TOOLS, "x"
    )
    assert "a1B2c3D4e: low" in rendered(codec, [QUESTION, calling(call), call.result("low")])


def test_tags_spell_tools_earlier_calls_and_results_as_text():
    call = ToolCall("1", "say", {"text": "hi"})
    history = [calling(call, reasoning_content="Hm."), *map(call.result, "ab"), QUESTION]
    (system, *rest), tools = Tags().prompt(history, TOOLS, None)
    assert "<say>text</say>" in system["content"]
    assert rest == [
        {"role": "assistant", "content": "<say>hi</say>", "reasoning_content": "Hm."},
        {"role": "user", "content": "Result: a\nResult: b\nWhen?"},
    ]
    assert not tools


def test_tags_keep_content_that_is_in_parts():
    own, image = {"type": "text", "text": "Be brief."}, {"type": "image"}
    messages = [{"role": "system", "content": [own]}, {"role": "tool", "content": [image]}]
    (system, result), _ = Tags().prompt(messages, TOOLS, None)
    first, guide = system["content"]
    assert first == own
    assert "<say>text</say>" in guide["text"]
    assert result["content"] == [{"type": "text", "text": "Result: "}, image]


@pytest.mark.parametrize(
    ("template", "thought"), [("qwen3_5_think", "Hm.\n</think>\n\n"), ("qwen3_coder", "")]
)
def test_an_xml_call_runs_and_a_broken_one_is_counted_and_goes_back(template, thought):
    def double(n: int, unit: str) -> str:
        return f"{2 * n} of {unit!r}"

    async def agent(task, chat):
        return float((await use_tools(chat, [QUESTION], [double])).answer.endswith("Done."))

    call = (
        "<tool_call>\n<function=double>\n<parameter=n>\n21\n</parameter>\n"
        "<parameter=unit>\n007\n</parameter>\n</function>\n</tool_call>"
    )
    replies = [thought + reply for reply in (call.replace("21", "many"), call, "Done.")]
    model = ScriptedModel(replies, real(template).tokenizer)
    episode = asyncio.run(model.run(agent, {}))
    assert (episode.reward, episode.metrics) == (1, {"tool_calls": 2, "malformed_calls": 1})
    assert "Error: the value of n is not valid JSON" in model.prompts[1]
    assert "42 of '007'" in model.prompts[2]
