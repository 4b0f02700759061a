"""Every chat template that trl ships, against transformers' own rendering of it."""

import asyncio
import json
import re
from fnmatch import fnmatch

import pytest
from tokenizers import normalizers, pre_tokenizers

from agentic_rl.agents.conformance import TOOLS, prove_tokenizer, try_conversation
from agentic_rl.errors import UserError
from tests.support.jobs import REPOSITORY
from tests.support.scripted import scripted_policy
from tests.support.templates import (
    conformance,
    conformance_table,
    needs_trl,
    real_policy,
    real_tokenizer,
    sources,
)
from tests.support.tiny import CHATML, HERMES

# By the templates' names: the tool format, and whether the model thinks.
MUST_WORK = {
    "qwen2_5 qwen2_5_v2 qwen2_5_base qwen3_instruct_2507 qwen3_vl": ("hermes", None),
    "qwen3 qwen3_v2 qwen3_thinking_2507": ("hermes", True),
    "qwen3_5_think qwen3_6*": ("qwen_xml", True),
    "qwen3_5_nothink": ("qwen_xml", False),
    "qwen3_coder*": ("qwen_xml", None),
    "deepseek_r1_distill*": ("tags", True),
    "deepseekv3 deepseekv3_v2": ("deepseek", True),
    "deepseekv3_v4": ("deepseek", None),
    "deepseekv3_v[56]": ("deepseek", False),
    "glm4moe glm4_7": ("glm", True),
    "llama3_1 llama3_2": ("llama", None),
    "deepseekv3_v3 gemma3 mistral mistral_v[23]": ("tags", None),
    "gptoss": ("harmony", True),
    "mistral_large* mistral_medium*": ("mistral", True),
}
SWITCH = re.compile("enable_thinking|not thinking is defined")
SYSTEM = "You advise sailors.\n\nGive times as words."
QUESTION = "When is the tide high in Dover?\nI leave in 2 days."


def as_the_template_takes_them(name, found):
    """The conversation and its tools, prepared here without the product's help."""
    _, _, _, calling, result, answer, follow_up, _ = json.loads(json.dumps(found.messages))
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    messages += [calling, result, answer, follow_up]
    [call] = calling["tool_calls"]
    arguments = call["function"]["arguments"]
    if found.tool_format == "tags":
        del calling["tool_calls"]
        calling["content"] = f"<tide_table>{arguments}</tide_table>"
        messages[3] = {"role": "user", "content": "Result: High at noon"}
    elif not name.startswith("deepseekv3"):
        call["function"]["arguments"] = json.loads(arguments)
    is_listed = found.tool_format != "tags" and not name.startswith("deepseekv3")
    for reply in (calling, answer):
        if thought := reply.pop("reasoning_content", None):
            reply |= with_thought(name, reply["content"], thought)
    if not is_listed:  # the product's list of the tools ends the system message
        start = found.prompts[0].index(SYSTEM)
        end = max(found.prompts[0].rfind(mark) + len(mark) for mark in ("tides.", "▁end｜>"))  # noqa: RUF001
        messages[0]["content"] = found.prompts[0][start:end]
    if name in ("gemma", "mistral_v3"):  # they have no system role
        system, question = messages.pop(0), messages[0]
        question["content"] = f"{system['content']}\n\n{question['content']}"
    if name in ("idefics2", "idefics3", "llava_next", "smolvlm"):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return messages, TOOLS if is_listed else None


def with_thought(name, content, thought):
    if name in ("gptoss", "lfm2_2_5", "lfm2_2_5_vl_v2"):
        return {"thinking": thought}
    if name.startswith("olmo3_think") or name == "lfm2_v3":
        return {"content": f"<think>\n{thought}\n</think>\n\n{content}"}
    return {"reasoning_content": thought}


@needs_trl
@pytest.mark.slow
@pytest.mark.parametrize("name", sources())
def test_each_turn_reads_the_templates_own_rendering(name):
    found = conformance(name)
    assert not isinstance(found, UserError), found
    messages, tools = as_the_template_takes_them(name, found)
    tokenizer = real_tokenizer(name)
    for prompt, end in zip(found.prompts, (-4, -2, None), strict=True):
        options = {"tools": tools, "add_generation_prompt": True, "tokenize": False}
        assert prompt == tokenizer.apply_chat_template(messages[:end], **options)
    said = [SYSTEM, QUESTION, "Looks up the tides.", "Dover Pier", "High at noon", "at midday"]
    assert [text for text in said if text not in found.prompts[-1]] == []


@needs_trl
@pytest.mark.slow
@pytest.mark.parametrize("patterns", MUST_WORK)
def test_the_main_families_think_and_call_in_their_own_way(patterns):
    for pattern in patterns.split():
        found = [conformance(name) for name in sources() if fnmatch(name, pattern)]
        assert {(each.tool_format, each.thinks) for each in found} == {MUST_WORK[patterns]}, pattern


@needs_trl
@pytest.mark.slow
@pytest.mark.parametrize("name", [n for n, source in sources().items() if SWITCH.search(source)])
def test_a_template_also_passes_with_its_thinking_switched(name):
    is_on = not conformance(name).thinks
    switched = real_policy(name, enable_thinking=is_on, thinking=is_on)
    assert asyncio.run(try_conversation(switched)).thinks or not is_on


@needs_trl
@pytest.mark.slow
def test_the_docs_have_the_table():
    assert len(sources()) > 100
    page = (REPOSITORY / "docs/models.md").read_text(encoding="utf-8")
    assert conformance_table() in page, "run script/generate_template_table.py"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('no users') }}", "refuses a conversation .* user: no users"),
        (CHATML.replace("m.content", "m.content | lower"), "leaves out the user message"),
        (CHATML.replace("m.content", "m.content.split() | join(' ')"), "change a question"),
        (CHATML.replace("in messages", "in messages[-3:]"), "leaves out the system message"),
        (
            CHATML.replace("in messages", "in messages if m.role != 'assistant'"),
            "leaves out a call of tide_table",
        ),
        (
            CHATML.replace("{{ m.content", "Hm: {{ m.reasoning }}. So: {{ m.content"),
            "writes a thought in a way that is not known",
        ),
    ],
)
def test_a_template_that_would_be_wrong_is_refused_with_its_cause(template, cause):
    with pytest.raises(UserError, match=cause):
        asyncio.run(try_conversation(scripted_policy(template=template)))


def test_a_thought_between_unheard_of_marks_is_found():
    thought = "{{ '<muse>' ~ m.reasoning ~ '</muse>' if m.reasoning }}{{ m.content }}"
    policy = scripted_policy(template=HERMES.replace("{{ m.content }}", thought))
    assert asyncio.run(try_conversation(policy)).thinks


@pytest.mark.parametrize(
    ("part", "value"),
    [("pre_tokenizer", pre_tokenizers.Metaspace()), ("normalizer", normalizers.Lowercase())],
)
def test_a_tokenizer_that_loses_text_is_refused(part, value):
    codec = scripted_policy().codec
    prove_tokenizer(codec)
    setattr(codec.tokenizer.backend_tokenizer, part, value)
    with pytest.raises(UserError, match="tokenizer loses text"):
        prove_tokenizer(codec)
