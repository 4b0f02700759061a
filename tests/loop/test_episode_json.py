import asyncio
import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest

from agentic_rl.core.sampling import Image
from agentic_rl.core.splicing import spliced
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import as_json, as_line, from_json
from agentic_rl.loop.replay import ReplayFeed
from tests.support.episodes import episode, rewritten_turns, turn
from tests.support.reference import prompt_of

IDS = list(range(3, 203))


def counted(steps):
    return episode(*spliced(turn([step, *IDS], [4]) for step in range(steps)))


def reader_in_the_docs():
    page = (Path(__file__).parents[2] / "docs/runs.md").read_text()
    exec(re.search(r"def sequences.*?(?=```)", page, re.DOTALL)[0], names := {})
    return names["sequences"]


def replayed(saved, folder):
    (file := folder / "step_000001.jsonl").write_text(json.dumps(saved))
    return asyncio.run(ReplayFeed([file], lambda ids: "", 330).take())[0].episodes[0]


def test_format_1_still_opens_and_is_written_as_it_was():
    """Commit 1a6dbb5 wrote an appended and a rewritten episode. Never write them again."""
    lines = (Path(__file__).with_name("format_1") / "episodes.jsonl").read_text().splitlines()
    appended, rewritten = episodes = [from_json(json.loads(line)) for line in lines]
    assert [t.parent for t in appended.turns] == [None, 0, 1, 2, 3, 4]
    assert [t.parent for t in rewritten.turns] == [None] * 6
    assert list(map(as_line, episodes)) == lines
    assert as_line(replace(appended, turns=spliced(appended.turns))) == lines[0]


@pytest.mark.parametrize("seed", range(5))
def test_spans_are_read_back_by_us_and_as_the_docs_say(seed, tmp_path):
    plain = rewritten_turns(random.Random(seed))
    expected = [prompt_of(plain, n) + each.sampled_ids for n, each in enumerate(plain)]
    for turns, version in ((plain, None), (spliced(plain), 2)):
        saved = json.loads(as_line(episode(*turns)))
        assert saved.get("format_version") == version
        assert reader_in_the_docs()(saved) == expected
        assert replayed(saved, tmp_path) == episode(*plain).without_versions()
        assert as_json(from_json(saved)) == as_json(episode(*turns))


def test_a_few_repeats_are_spelled_out_and_more_cannot_be_misread():
    assert [t["context_ids"] for t in as_json(counted(2))["turns"]] == [[0, *IDS], [1, *IDS]]
    assert not any("context_ids" in each for each in as_json(counted(3))["turns"])


def test_a_repeated_image_is_saved_once():
    red, blue = Image(b"red", "{}"), Image(b"blue", "{}")
    shown = [(red,), (red, blue), (blue,)]
    turns = [replace(t, images=p) for t, p in zip(counted(3).turns, shown, strict=True)]
    saved = json.loads(as_line(episode(*turns)))
    assert len(saved["pictures"]) == 2
    assert [each.images for each in from_json(saved).turns] == shown


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"context": [{"turn": 2, "start": 0, "stop": 1}]}, "not a span of an earlier turn"),
        ({"context": [{"turn": -1, "start": 0, "stop": 1}]}, "not a span"),
        ({"context": [{"turn": 0, "start": 0, "stop": 203}]}, "not a span"),
        ({"context": [{"turn": 0, "start": -5, "stop": 3}]}, "not a span"),
        ({"context": [{"turn": 0, "start": 0.5, "stop": 3}]}, "not a span"),
        ({"context": [3, 4]}, "not a saved episode"),
        ({"context": [[330], [3]]}, "do not spell its text"),
        ({"parent": 2}, "parent must come before it"),
        ({"pictures": [-1]}, "not a saved episode"),
    ],
)
def test_a_damaged_turn_is_refused(change, cause, tmp_path):
    saved = as_json(counted(3))
    saved["turns"][2] |= change
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        replayed(saved, tmp_path)


def test_spans_that_multiply_are_refused(tmp_path):
    saved = as_json(counted(3))
    saved["turns"][1]["context"] = [{"turn": 0, "start": 0, "stop": 200}] * 300
    saved["turns"][2]["context"] = [{"turn": 1, "start": 0, "stop": 60000}] * 300
    with pytest.raises(UserError, match="turn 2 has more than 16777216 tokens"):
        replayed(saved, tmp_path)


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="has format 3; upgrade"):
        replayed(as_json(counted(3)) | {"format_version": 3}, tmp_path)


@pytest.mark.parametrize("steps", [1, 9], ids=["format 1", "format 2"])
def test_an_untrained_turn_and_an_overflow_are_saved_only_where_they_occur(steps):
    plain = counted(steps)
    marked = replace(plain, turns=[replace(t, train=False) for t in plain.turns], overflowed=True)
    assert from_json(json.loads(as_line(marked))) == marked
    assert not re.search("train|overflowed", as_line(plain))


def test_a_replayed_reward_must_fit_an_advantage(tmp_path):
    with pytest.raises(UserError, match="line 1: a reward must be a finite number, at most"):
        replayed(as_json(episode(reward=1e308)), tmp_path)
