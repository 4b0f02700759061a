import io

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

from agentic_rl.embodied.spaces import Spaces
from agentic_rl.embodied.video import Video
from agentic_rl.errors import UserError
from tests.support.embodied import config_of, started

BOX = spaces.Box(-2, 4, (1,))


def collected(config):
    worker, rank = started(config)
    return worker.collect(rank.weights(0), 0, False)


def counters(mode, terminates=False, **values):
    options = {"terminates": terminates} | ({"mode": mode} if mode else {})
    return config_of("counters" if mode else "Counter", options, env__batched=bool(mode), **values)


@pytest.mark.parametrize("terminates", [False, True])
@pytest.mark.parametrize("mode", [None, "SameStep", "NextStep", "Disabled"])
def test_every_way_of_resetting_gives_the_same_rows(mode, terminates):
    found = collected(counters(mode, terminates, env__decisions_per_step=5 + (mode == "NextStep")))
    data = found.transitions
    assert data.observations["state"][:, 0].tolist() == [0, 1, 2, 0, 1] * 2
    following = data.following(data.observations["state"], data.finals["state"])
    assert following[:, 0].tolist() == data.rewards[:, 0].tolist() == [1, 2, 3, 1, 2] * 2
    assert data.is_last.tolist() == [False, False, True, False, True] * 2
    assert data.terminated.tolist() == [False, False, terminates, False, False] * 2
    assert [(own.reward, own.length, own.success) for own in found.episodes] == [(6, 3, True)] * 2


def test_last_observations_may_come_as_one_batch_of_tensors():
    config = config_of("TensorCounters", env__batched=True, env__decisions_per_step=4)
    data = collected(config).transitions
    assert data.observations["state"][:, 0].tolist() == [0, 1, 0, 1, 0, 1, 2, 0]
    following = data.following(data.observations["state"], data.finals["state"])
    assert following[:, 0].tolist() == [1, 2, 1, 2, 1, 2, 3, 1]


def test_missing_last_observations_are_named():
    with pytest.raises(UserError, match="neither final_obs nor final_observation"):
        collected(config_of("TensorCounters", {"key": "other"}, env__batched=True))


@pytest.mark.parametrize("mode", [None, "Disabled"])
def test_a_chunk_stops_where_its_episode_ends(mode):
    data = collected(counters(mode, policy__chunk=2, env__decisions_per_step=3)).transitions
    assert data.rewards.tolist() == [[1, 2], [3, 0], [1, 2]] * 2
    assert data.executed.sum(1).tolist() == [2, 1, 2] * 2
    assert data.finals["state"][:, 0].tolist() == [3, 2] * 2


def test_a_simulator_that_resets_itself_takes_no_chunks():
    with pytest.raises(UserError, match="middle of a chunk"):
        started(counters("SameStep", policy__chunk=2))


def test_gymnasiums_own_batched_cartpole_plugs_in():
    keys = {"env__path": None, "env__id": "CartPole-v1", "env__batched": True}
    worker, rank = started(config_of(**keys))
    assert worker.collect(rank.weights(0), 0, False).transitions.rewards.min() == 1
    episodes = worker.play(None, 0, [1, 2, 3], "evaluate").episodes
    assert [own.reward for own in episodes] == [own.length for own in episodes]
    assert len(episodes) == 3


def test_the_executed_action_is_the_one_stored():
    config = config_of(options={"helped": True}, algorithm__name="rlpd", env__decisions_per_step=10)
    data = collected(config).transitions
    states = data.observations["state"]
    moved = (data.following(states, data.finals["state"]) - states) / 0.2
    np.testing.assert_allclose(data.actions[:, 0], moved, atol=1e-5)
    assert data.intervened.tolist() == [False, True] * 10


def test_nested_observations_become_a_state_images_and_an_instruction():
    image = spaces.Box(0, 255, (8, 8, 3), np.uint8)
    inner = spaces.Tuple([spaces.Discrete(3, start=1), image])
    found = Spaces.of(spaces.Dict(a=BOX, b=inner, c=spaces.Text(2)), BOX)
    seen = found.encode({"a": [0.5], "b": (3, frame := image.sample()), "c": "é"})
    assert seen["state"].tolist() == [0.5, 0, 0, 1]
    assert (seen["image/b/1"] == frame).all()
    assert seen["instruction"].tobytes().rstrip(b"\0").decode() == "é"


def test_actions_are_scaled_and_clipped():
    found = Spaces.of(BOX, BOX)
    assert found.to_env(np.array([[-1.0], [0.5], [7.0]])).tolist() == [[-2], [2.5], [4]]
    assert found.from_env([2.5]).tolist() == [0.5]
    assert Spaces.of(BOX, spaces.Discrete(2, start=5)).to_env(np.array([[1.0]])).tolist() == [6]


@pytest.mark.parametrize(
    ("observations", "actions", "message"),
    [
        (BOX, spaces.MultiDiscrete([2, 2]), "give a Discrete or a Box"),
        (BOX, spaces.Box(-np.inf, 1, (1,)), "finite bounds"),
        (spaces.Sequence(BOX), BOX, "no fixed size"),
    ],
)
def test_an_unusable_space_is_named(observations, actions, message):
    with pytest.raises(UserError, match=message):
        Spaces.of(observations, actions)


def test_a_long_video_keeps_every_fourth_frame():
    video, noise = Video(), np.random.default_rng(0)
    for _ in range(250):
        video.add(lambda: noise.integers(0, 255, (8, 8, 3), np.uint8))
    with Image.open(io.BytesIO(video.encoded())) as film:
        assert film.n_frames == 63
