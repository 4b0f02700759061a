"""Routes from the embedded sampler to a trainer, through calls that repeat each other."""

import asyncio
import itertools
import pickle
from dataclasses import replace

import pytest

from agentic_rl.agents.routes import RouteKeeper
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.episode import Turn
from agentic_rl.loop.episode_json import as_json
from agentic_rl.samplers.embedded.sampler import EmbeddedSampler
from tests.support.batches import train
from tests.support.episodes import episode
from tests.support.local import load_weights, make_trainer, sampler_settings
from tests.support.requests import PROMPT, request
from tests.support.routes import change_choices, gaps

pytestmark = pytest.mark.slow


class Engines:
    """They serve calls in turn, and take the neighbours of the experts that they should."""

    def __init__(self, folder):
        settings = replace(sampler_settings(512), gives_routes=True)
        self.all = [
            EmbeddedSampler(folder, settings, cache_tokens=999, step_tokens=16) for _ in "ab"
        ]
        for engine in self.all:
            change_choices(engine._decoder.model, lambda _, chosen: (chosen + 1) % 4)
        self._next = itertools.cycle(self.all)

    async def sample(self, asked):
        return await next(self._next).sample(asked)

    async def update(self, weights, version):
        for engine in self.all:
            await engine.pause()
            await load_weights(engine, weights.items(), version)
            await engine.wake()


async def converse(keeper, history, count):
    """As with a thinking model, the history keeps only the end of each reply."""
    turns = []
    for seed in range(count):
        sample = await keeper.sample(asked := request(history, seed))
        turns.append(Turn.of(sample, None, asked.prompt_ids, asked.settings, {}))
        history += [*sample.ids[-3:], 5, 6]
    return turns


@pytest.mark.parametrize("family", ["qwen3-moe", "deepseek-v3"])
def test_each_route_is_sent_once_for_each_version_and_closes_the_gap(tiny, family):
    engines, trainer, history = Engines(tiny(family)), make_trainer(tiny(family)), list(PROMPT)
    keeper = RouteKeeper(engines)

    async def scenario():
        turns = await converse(keeper, history, 4)
        distinct = {
            tuple(ids[:length])
            for ids in (turn.context_ids + turn.sampled_ids for turn in turns)
            for length in range(1, len(ids))
        }
        assert sum(len(turn.routes.experts) for turn in turns) == len(distinct)
        # The last turn still has the routes that came with the others.
        for kept in (turns, pickle.loads(pickle.dumps(turns[-1:]))):
            replayed, own = gaps(trainer, [episode(*kept)], version=0)
            assert replayed < 1e-4 < 1e-3 < own

        under_way = asyncio.create_task(keeper.sample(long := request(history, tokens=200)))
        await engines.all[0].sample(request(tokens=3))
        await engines.update(train(trainer, [0], lr=0.05), 1)
        spanning = await under_way
        assert spanning.version_changes
        later = [Turn.of(spanning, None, long.prompt_ids, long.settings, {})]
        later += await converse(keeper, history, 2)
        assert [turn.routes.start > 0 for turn in later] == [False, True, True]
        replayed, own = gaps(trainer, [episode(*turns, *later)], version=1)
        assert replayed < 1e-4 < 1e-3 < own
        return turns

    turns = asyncio.run(scenario())
    assert turns[0].routes.experts.itemsize == 1
    bare = [replace(turn, routes=None) for turn in turns]
    assert as_json(episode(*turns)) == as_json(episode(*bare))

    # With a hint, as for a teacher, no later token has the route of another context.
    hinted = replace(turns[0], context_ids=[*PROMPT[:9], 99, *PROMPT[9:]])
    [row] = to_batch([episode(hinted)]).rows
    assert row.routes.read([(row.path, 0)]).is_known.nonzero()[0].tolist() == list(range(9))
