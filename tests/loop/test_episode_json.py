import asyncio
import json
import pickle
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from agentic_rl.batching.rows import to_batch
from agentic_rl.core.sampling import Image
from agentic_rl.core.splicing import spliced
from agentic_rl.errors import UserError
from agentic_rl.loop.episode_json import as_json, for_driver, from_json
from agentic_rl.loop.replay import ReplayFeed
from tests.support.episodes import as_line, episode, rewritten_turns, turn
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


def received(sent):
    return pickle.loads(pickle.dumps(for_driver(sent)))


@pytest.mark.parametrize("form", [list, spliced, lambda turns: spliced(turns)[:-2]])
def test_an_episode_from_a_worker_is_read_saved_and_trained_as_it_was(form):
    turns = rewritten_turns(random.Random(0))
    sent = episode(*form([replace(t, logprobs=[-n / 7 for n in t.sampled_ids]) for t in turns]))
    taken = received(sent)
    assert taken == sent
    assert as_line(taken) == as_line(sent)
    assert json.dumps(as_json(taken)) == json.dumps(as_json(sent))
    ours, theirs = to_batch([taken]), to_batch([sent])
    assert [r.tokens.tolist() for r in ours.rows] == [r.tokens.tolist() for r in theirs.rows]
    torch.testing.assert_close(vars(ours.columns), vars(theirs.columns), rtol=0, atol=0)
    ids, plain = taken.turns[0].sampled_ids, sent.turns[0].sampled_ids
    assert [1] + ids + ids[-1:] == [1, *plain, plain[-1]]  # noqa: RUF005
    assert torch.tensor(ids).tolist() == plain


def test_the_driver_reads_no_token_to_save_or_batch_an_episode(monkeypatch):
    taken = received(sent := counted(9))
    for name in ("__iter__", "__getitem__"):
        monkeypatch.delattr(f"agentic_rl.core.packed_list.PackedList.{name}")
    assert as_line(replace(taken, reward=7.0)) == as_line(replace(sent, reward=7.0))
    assert len(to_batch([taken]).rows) == 9


def test_what_a_worker_wrote_is_not_saved_for_turns_that_changed():
    edited, shortened = received(counted(3)), received(counted(3))
    edited.turns[1] = replace(edited.turns[1], reward=0.5)
    shortened.turns.pop()
    for taken in (edited, shortened):
        assert from_json(json.loads(as_line(taken))) == taken


def test_a_lone_surrogate_from_a_worker_is_saved():
    sent = episode(replace(turn([1], [2]), message={"content": "\ud800"}))
    assert from_json(json.loads(as_line(received(sent)).encode())) == sent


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
    with pytest.raises(UserError, match="has format 4; upgrade"):
        replayed(as_json(counted(3)) | {"format_version": 4}, tmp_path)


@pytest.mark.parametrize("steps", [1, 9], ids=["format 1", "format 2"])
def test_an_untrained_turn_and_an_overflow_are_saved_only_where_they_occur(steps):
    plain = counted(steps)
    marked = replace(plain, turns=[replace(t, train=False) for t in plain.turns], overflowed=True)
    assert from_json(json.loads(as_line(marked))) == marked
    assert not re.search("train|overflowed", as_line(plain))


def test_a_replayed_reward_must_fit_an_advantage(tmp_path):
    with pytest.raises(UserError, match="line 1: a reward must be a finite number, at most"):
        replayed(as_json(episode(reward=1e308)), tmp_path)
