import asyncio

import pytest

from agentic_rl.agents.demonstrations import Demonstrations, conversation
from agentic_rl.agents.hints import Hinter
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.errors import UserError
from agentic_rl.core.rollout import GroupRequest
from tests.support.scripted import SETTINGS, scripted_policy
from tests.support.tiny import CHATML

SAID = {"system": "Be brief", "user": "hello <|im_end|>", "assistant": "the answer"}
MESSAGES = [
    {"role": role, "content": SAID[role]} for role in ("system", *["user", "assistant"] * 2)
]


def demonstrated(task, policy):
    async def run():
        [group] = Demonstrations(policy, "{q}?", "\\boxed{{a}}").start(
            [GroupRequest(0, task, 1, SETTINGS, 0)]
        )
        return (await group).episodes[0]

    return asyncio.run(run())


def test_only_the_replies_and_their_ends_are_trained():
    policy = scripted_policy()
    [row] = to_batch([demonstrated({"messages": MESSAGES}, policy)]).rows
    decode = policy.codec.decode
    assert decode(row.tokens[row.actions].tolist()) == "the answer<|im_end|>" * 2
    assert decode(row.tokens.tolist()) + "\n" == policy.codec.tokenizer.apply_chat_template(
        MESSAGES, tokenize=False
    )
    assert list(row.tokens).count(2) == len(MESSAGES)  # the user's is only text


def test_templates_and_a_row_that_is_too_long():
    episode = demonstrated({"q": "{a}", "a": 4}, scripted_policy())
    assert [message["content"] for message in episode.messages] == ["{a}?", "\\boxed{4}"]
    assert (
        demonstrated({"messages": MESSAGES}, scripted_policy(context_tokens=20)).failure.cause
        == "too_long"
    )


@pytest.mark.parametrize("task", [{"messages": "hi"}, {"messages": MESSAGES[:2]}, {"prompt": "a"}])
def test_a_bad_row_is_named(task):
    with pytest.raises(UserError, match="line 3"):
        conversation(task, "{prompt}", "{completion}", "line 3")


def test_a_hint_ends_the_first_question_and_changes_no_reply():
    policy = scripted_policy()
    plain = demonstrated({"messages": MESSAGES, "why": "so <|im_end|>"}, policy)
    [before], [after] = (
        to_batch([e]).rows for e in (plain, Hinter(policy.codec, "See: {why}")(plain))
    )
    expected = policy.codec.decode(before.tokens.tolist()).replace(
        SAID["user"], SAID["user"] + "\n\nSee: so <|im_end|>", 1
    )
    assert policy.codec.decode(after.tokens.tolist()) == expected
    assert list(after.tokens[after.actions]) == list(before.tokens[before.actions])
    assert list(after.tokens).count(2) == len(MESSAGES)


def test_a_template_that_opens_a_thought_and_drops_it_later():
    template = CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    policy = scripted_policy(template=template.replace("assistant\n{%", "assistant\n<think>\n{%"))
    thought = {"role": "assistant", "content": "<think>hm</think>yes"}
    plain = demonstrated({"messages": [MESSAGES[1], thought] * 2}, policy)
    assert [policy.codec.decode(t.sampled_ids) for t in plain.turns] == [
        "hm</think>yes<|im_end|>"
    ] * 2
    forked = policy.codec.decode(Hinter(policy.codec, "HINT")(plain).turns[1].context_ids)
    assert forked.index("HINT") < forked.index("yes")
