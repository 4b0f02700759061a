"""Replies as the real models write them, under their own templates."""

# ruff: noqa: RUF001
import asyncio

import pytest

from agentic_rl import Game, play, use_tools
from agentic_rl.agents.chat import Chat
from agentic_rl.loop.replay import ReplayFeed
from agentic_rl.rewards import grade_math
from tests.support.episodes import as_line, episode
from tests.support.scripted import SETTINGS
from tests.support.templates import needs_trl, real_policy

pytestmark = needs_trl
ASKED = [{"role": "user", "content": "What is 3 + 4?"}]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"
# What comes before the thought, between it and the answer, and after the answer.
WRITING = {
    "qwen3": ("<think>\n", "\n</think>\n\n", "<|im_end|>"),
    "qwen3_6": ("", "\n</think>\n\n", "<|im_end|>"),
    "deepseek_r1_distill": ("", "\n</think>\n\n", "<｜end▁of▁sentence｜>"),
    "deepseek_r1_distill_v2": ("<think>\n", "\n</think>\n\n", "<｜end▁of▁sentence｜>"),
    "glm4moe": ("\n<think>", "</think>\n", "<|user|>"),
    "gptoss": (ANALYSIS, f"<|end|>{FINAL}", "<|return|>"),
    "mistral_medium_3_5": ("[THINK]", "[/THINK]", "</s>"),
    "gemma4": ("<|channel>thought\n", "\n<channel|>", "<turn|>"),
    "olmo3_think": ("\n", "\n</think>\n\n", "<|endoftext|>"),
}
each_family = pytest.mark.parametrize("name", WRITING)


def writes(name, thought, answer):
    before, between, end = WRITING[name]
    return before + thought + between + answer + end


def chat_with(policy):
    return Chat(policy.dialogue(0, 0), SETTINGS)


def reply_of(policy, messages=ASKED, **options):
    return asyncio.run(chat_with(policy).complete(messages, **options))


def learned(name, reply, tools=(), **template_kwargs):
    policy = real_policy(name).with_template_options(template_kwargs)
    dialogue = policy.dialogue(0, 0)
    dialogue.demonstrate(ASKED, list(tools), {"role": "assistant"} | reply)
    return policy.codec.decode(dialogue.recording.turns[0].sampled_ids)


def look_up(word: str) -> str:
    """Gives a word's meaning."""
    return f"{word.upper()} is a number"


@each_family
def test_the_text_is_the_answer_and_the_reasoning_is_the_thought(name):
    written = writes(name, "Maybe \\boxed{5}.\nNo.", "It is 7.")
    reply = reply_of(real_policy(name, written))
    assert (reply.text, reply.reasoning) == ("It is 7.", "Maybe \\boxed{5}.\nNo.")
    assert reply.raw_text + WRITING[name][2] == written
    assert reply.message["reasoning_content"] == reply.reasoning


@each_family
def test_an_unfinished_thought_has_no_answer_and_calls_no_tool(name):
    thought = '<tool_call>{"name": "look_up", "arguments": {"word": "a"}}</tool_call> then 7'
    reply = reply_of(real_policy(name, WRITING[name][0] + thought), tools=[look_up])
    assert (reply.text, reply.tool_calls, reply.reasoning) == ("", (), thought)


@pytest.mark.slow
def test_a_grader_sees_only_the_answer():
    async def grades():
        texts = writes("qwen3_6", "\\boxed{5}", "It is 7"), "It could be 6, or 7"
        chat = chat_with(real_policy("qwen3_6", *texts))
        whole, cut = await chat.complete(ASKED), await chat.complete(ASKED)
        return [await grade_math(r.text, n) for r, n in ((whole, 7), (whole, 5), (cut, 7))]

    assert asyncio.run(grades()) == [1, 0, 0]


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3_instruct_2507"])
def test_another_models_text_is_unchanged(name):
    reply = reply_of(real_policy(name, text := " <think>Hm.</think>\n\n7 "))
    assert (reply.text, reply.raw_text, reply.reasoning) == (text, text, "")
    assert reply.message == {"role": "assistant", "content": text}


def test_with_thinking_off_the_whole_reply_is_the_answer():
    reply = reply_of(real_policy("qwen3_6", "7<|im_end|>", enable_thinking=False))
    assert (reply.text, reply.reasoning) == ("7", "")


def test_a_mark_that_is_only_quoted_ends_no_thought():
    quoted = real_policy("qwen3_6").codec.escape("</think>")
    reply = reply_of(real_policy("qwen3_6", writes("qwen3_6", f"a {quoted} b", f"c {quoted} d")))
    assert (reply.reasoning, reply.text) == ("a </think> b", "c </think> d")


def test_marks_that_are_copied_in_pieces_from_the_question_count():
    copied = real_policy("qwen3").codec.escape("<think>Hm.</think>7")
    reply = reply_of(real_policy("qwen3", copied + "<|im_end|>"))
    assert (reply.reasoning, reply.text) == ("Hm.", "7")


def test_a_tag_in_a_thought_that_the_prompt_opened_is_not_run():
    policy = real_policy("deepseek_r1_distill", "I might use <look_up>a</look_up>")
    [call] = reply_of(policy, tools=[look_up]).tool_calls
    assert "end your reasoning" in call.error


@each_family
def test_a_game_gets_only_the_answer_and_goes_on_after_an_unfinished_thought(name):
    class Guess:
        def reset(self, seed):
            return "Guess.", {}

        def step(self, action):
            return "No.", float(action == "7"), action == "7", False, {}

    game = Game(Guess())
    policy = real_policy(name, WRITING[name][0] + "7", writes(name, "Not 5.", "7"))
    assert asyncio.run(play(chat_with(policy), game)) == 1
    assert [move.action for move in game.moves] == [None, "", "7"]


@pytest.mark.parametrize(
    ("name", "calling", "parent"),
    [
        (
            "qwen3",
            '<think>\nLook.\n</think>\n\n<tool_call>{"arguments":{"word":"seven"},"name":"look_up"}'
            "</tool_call><|im_end|>",
            0,
        ),
        (
            "qwen3_6",
            "Look.\n</think>\n\nOne moment.\n<tool_call><function=look_up>\n<parameter=word>\n"
            "seven\n</parameter></function></tool_call><|im_end|>",
            0,
        ),
        (
            "glm4moe",
            "\n<think>Look.</think>\n<tool_call>look_up<arg_key>word</arg_key>"
            "<arg_value>seven</arg_value></tool_call><|observation|>",
            0,
        ),
        (
            "gptoss",
            f"{ANALYSIS}Look.<|end|><|start|>assistant<|channel|>commentary<|message|>One moment."
            "<|end|><|start|>assistant<|channel|>commentary to=functions.look_up json<|message|>"
            '{"word":"seven"}<|call|>',
            None,
        ),
        (
            "mistral_medium_3_5",
            '[THINK]Look.[/THINK][TOOL_CALLS]look_up[ARGS]{"word": "seven"}</s>',
            0,
        ),
    ],
)
def test_a_thought_stays_in_the_context_while_its_call_runs(name, calling, parent):
    policy = real_policy(name, calling, writes(name, "So.", "7"))
    chat = chat_with(policy)
    run = asyncio.run(use_tools(chat, ASKED, [look_up]))
    assert (run.answer, run.calls, run.errors) == ("7", 1, 0)
    assert "Look." in policy.sampler.prompts[1]
    assert "SEVEN is a number" in policy.sampler.prompts[1]
    assert chat._dialogue.recording.turns[1].parent == parent
    asyncio.run(chat.complete([*run.messages, *ASKED], tools=[look_up]))
    assert "SEVEN is a number" in policy.sampler.prompts[2]


def test_an_answer_in_two_channels_can_be_replayed(tmp_path):
    preamble = "<|channel|>commentary<|message|>One moment.<|end|>"
    policy = real_policy("gptoss", f"{preamble}{FINAL}7<|return|>")
    dialogue = policy.dialogue(0, 0)
    assert asyncio.run(dialogue.reply(ASKED, [], SETTINGS)).reply.text == "One moment.\n7"
    (file := tmp_path / "step.jsonl").write_text(as_line(episode(*dialogue.recording.turns)))
    [group] = asyncio.run(ReplayFeed([file], policy.codec.decode, policy.vocabulary_size).take())
    assert group.episodes[0].turns[0].sampled_ids == dialogue.recording.turns[0].sampled_ids


def test_the_model_reads_no_thought_that_the_agent_took_out():
    async def agent(chat):
        reply = await chat.complete(ASKED)
        for message in (reply.message, {"role": "assistant", "content": reply.text}):
            await chat.complete([*ASKED, message, *ASKED])
        await chat.complete([*ASKED, {"role": "assistant", "content": reply.raw_text}, *ASKED])

    policy = real_policy("qwen3_8", writes("qwen3_6", "PONDER", "7"))  # it keeps earlier thoughts
    asyncio.run(agent(chat_with(policy)))
    _, kept, taken_out, raw = policy.sampler.prompts
    assert ("PONDER" in kept, "PONDER" in taken_out, raw) == (True, False, kept)


@each_family
@pytest.mark.parametrize("answer", ["7", " 7", "7\n"])
def test_a_demonstration_teaches_the_thought_its_close_and_the_answer(name, answer):
    text = learned(name, {"content": answer, "reasoning_content": "PONDER"})
    assert text.replace(answer, "7") == writes(name, "PONDER", "7") or (
        "".join(text.split()) == "".join(writes(name, "PONDER", "7").split())
    )
    reply = reply_of(real_policy(name, text))
    assert (reply.reasoning, reply.text.strip()) == ("PONDER", "7")


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "deepseek_r1_distill", "olmo3_think"])
def test_a_demonstration_may_hold_its_thought_in_its_content(name):
    inline = {"content": "<think>\nPONDER\n</think>\n\n7"}
    assert learned(name, inline) == writes(name, "PONDER", "7")


@pytest.mark.parametrize("name", ["qwen3_6", "deepseek_r1_distill"])
def test_a_mark_that_a_demonstration_quotes_is_taught_as_text(name):
    policy = real_policy(name)
    reply = {"role": "assistant", "content": "c </think> d", "reasoning_content": "a </think> b"}
    ids = policy.speller.ids(reply, [], policy.template.render(ASKED, []))
    assert policy.codec.decode(ids) == writes(name, "a </think> b", "c </think> d")
    assert ids.count(policy.codec.tokenizer.convert_tokens_to_ids("</think>")) == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "deepseek_r1_distill", "glm4moe"])
@pytest.mark.parametrize("answer", ["Open it with <think> first.", "Write <think>x</think> first."])
def test_a_mark_inside_a_given_answer_begins_no_thought(name, answer):
    assert answer in learned(name, {"content": answer})
    policy = real_policy(name, "7")
    reply_of(policy, [*ASKED, {"role": "assistant", "content": answer}, *ASKED])
    assert answer in policy.sampler.prompts[0]


def test_an_opening_mark_after_a_given_thought_stays_in_the_answer():
    inline = {"content": "<think>\nPONDER\n</think>\n\nOpen it with <think> first."}
    assert learned("qwen3", inline) == writes("qwen3", "PONDER", "Open it with <think> first.")


@pytest.mark.parametrize("name", ["qwen3_6", "deepseek_r1_distill", "glm4_7", "nemotron_3_nano"])
def test_a_demonstration_without_a_thought_closes_the_one_that_the_prompt_opens(name):
    assert "".join(learned(name, {"content": "7"}).split()).startswith("</think>7<")


@pytest.mark.parametrize(
    ("name", "reply", "options", "cause"),
    [
        ("qwen2_5", {"content": "7", "reasoning_content": "Hm"}, {}, "knows none"),
        ("qwen3", {"content": "<think>Hm</think>7"}, {"enable_thinking": False}, "thinking off"),
        ("qwen3", {"content": "<think>Hm"}, {}, "no answer after it"),
    ],
)
def test_a_thought_that_cannot_be_taught_is_refused(name, reply, options, cause):
    with pytest.raises(ValueError, match=cause):
        learned(name, reply, **options)


@pytest.mark.parametrize(
    ("name", "prefill", "prompt_end", "written", "reasoning"),
    [
        ("smollm2", "It is", "assistant\nIt is", " 7", ""),
        ("gemma3", "It is ", "model\nIt is ", "7", ""),
        ("qwen3_6", "It is", "<think>\n\n</think>\n\nIt is", " 7", ""),
        ("deepseek_r1_distill", "It is", "<think>\n\n</think>\n\nIt is", " 7", ""),
        ("gptoss", "It is", f"{FINAL}It is", " 7", ""),
        (
            "qwen3",
            "<think>\nFirst ",
            "assistant\n<think>\nFirst ",
            "add</think>It is 7",
            "First add",
        ),
        (
            "qwen3_6",
            "<think>First",
            "assistant\n<think>\nFirst",
            " add</think>It is 7",
            "First add",
        ),
        ("deepseek_r1_distill", "<think>So", "｜><think>\nSo", "</think>It is 7", "So"),
    ],
)
def test_a_prefill_begins_the_reply_and_is_not_trained(
    name, prefill, prompt_end, written, reasoning
):
    policy = real_policy(name, written)
    chat = chat_with(policy)
    reply = asyncio.run(chat.complete(ASKED, prefill=prefill))
    assert policy.sampler.prompts[0].endswith(prompt_end)
    assert (reply.text, reply.reasoning) == ("It is 7", reasoning)
    assert policy.codec.decode(chat._dialogue.recording.turns[0].sampled_ids) == written
    assert chat._dialogue.recording.messages == [*ASKED, reply.message]
