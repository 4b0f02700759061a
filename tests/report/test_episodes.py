"""What the console and the page show of an episode with spans."""

from dataclasses import replace

import pytest

from agentic_rl.core.sampling import Image
from agentic_rl.core.splicing import spliced
from agentic_rl.loop.episode_json import as_json
from agentic_rl.report.cards import card
from agentic_rl.report.episodes import show_episode
from agentic_rl.report.spelling import Speller
from tests.support.episodes import episode, turn
from tests.support.reports import said, tokenizer


def repeating(digits):
    text = "".join(map(str, range(1000)))[:digits]
    return text, episode(*spliced(said(f"{mark}{text}!", mark) for mark in "XYZ"))


def test_the_console_spells_a_short_repeat_and_names_a_long_one(capsys):
    text, short = repeating(200)
    show_episode(short, "one", tokenizer().decode)
    assert f"Z{text}!«Z»" in capsys.readouterr().out
    show_episode(repeating(300)[1], "two", tokenizer().decode)
    assert "Z[301 tokens repeated from reply 2 or its prompt]«Z»" in capsys.readouterr().out


def test_the_page_names_each_repeat_and_shows_a_image_once():
    text, made = repeating(200)
    turns = [replace(each, images=(Image(b"png", "{}"),)) for each in made.turns]
    speller = Speller(tokenizer().backend_tokenizer)
    first, _, last = card(as_json(episode(*turns)), {}, speller)["turns"]
    assert (first["context"], first["pictures"]) == (f"X{text}!", ["cG5n"])
    assert last["context"] == "Z[201 tokens repeated from reply 2 or its prompt]"
    assert (last["contextLength"], last["pictures"]) == (202, [])


def test_a_thought_is_shown_where_there_are_no_tokens_to_spell(capsys):
    reply = {"role": "assistant", "content": "7", "reasoning_content": "PONDER"}
    remote = episode(replace(turn([], []), message=reply), messages=[reply])
    show_episode(remote, "one", None)
    assert "[thought] PONDER\n[assistant] 7" in capsys.readouterr().out
    [shown] = card(as_json(remote), {}, None)["turns"]
    assert (shown["reasoning"], shown["text"]) == ("PONDER", "7")


@pytest.mark.parametrize(
    ("thinking", "rest", "thought", "answer"),
    [
        ("<think>\nthink\n</think>", "\n\nthink", "think", "think"),
        ("7[/THINK]", "7", "7", "7"),  # the prompt opened it
        ("<think>cut off", "", "cut off", ""),
        ("", "<think>a</think>said<think>b", "b", "said"),  # an answer is never shown as thinking
        ("", "<think>7</think>", "", "<think>7</think>"),  # the template knows no thought
    ],
)
def test_the_thinking_tokens_are_those_of_the_thought_and_its_marks(
    thinking, rest, thought, answer
):
    only = said("q", thinking + rest, content=answer, reasoning_content=thought)
    speller = Speller(tokenizer().backend_tokenizer)
    [shown] = card(as_json(episode(only)), {}, speller)["turns"]
    assert "".join(shown["tokens"][: shown["thinkingTokens"]]) == thinking


def test_the_console_marks_only_trained_replies_and_names_an_overflow(capsys):
    turns = [replace(said("a", "1"), train=False), said("b", "2", 0)]
    show_episode(episode(*turns, reward=0.5, overflowed=True), "one", tokenizer().decode)
    assert "its group's lowest reward, 0.5\na1b«2»" in capsys.readouterr().out
