"""Episodes made by hand or at random."""

from agentic_rl.core.episode import Episode, Failure, Group, Turn
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.loop.episode_json import as_bytes


def turn(context, sampled, parent=None, temperature=1.0, logprobs=None, finish="stop"):
    settings = SamplingSettings(max_new_tokens=8, temperature=temperature)
    return Turn(parent, list(context), list(sampled), logprobs, 0, settings, finish, {})


def episode(*turns, reward=1.0, **fields):
    return Episode({}, 0, list(turns) or [turn([3], [4])], reward, **fields)


def failed(cause="ValueError"):
    return Episode({}, 0, [], failure=Failure(cause, f"details of the {cause}"))


def as_line(episode):
    return as_bytes(episode).decode()


def random_groups(rng, groups=3, size=3):
    """A shared preamble, a task for each group, and episodes that branch, restart and repeat."""

    def tokens(least, most):
        # Few distinct tokens, so that unrelated turns often begin alike.
        return [rng.randrange(3, 7) for _ in range(rng.randint(least, most))]

    def random_episode(task):
        turns = []
        for _ in range(rng.randint(1, 4)):
            parent = rng.choice([None, *range(len(turns))])
            context = task if parent is None else tokens(0, 4)
            turns.append(turn(context, tokens(1, 5), parent, rng.choice([0.7, 1.0])))
        return episode(*turns, reward=rng.random())

    preamble = tokens(0, 24)
    tasks = [preamble + tokens(1, 6) for _ in range(groups)]
    return [Group([random_episode(task) for _ in range(size)]) for task in tasks]


def rewritten_turns(rng, count=14, distinct=300):
    """Each context is new, or an earlier turn's sequence with a few stretches replaced."""

    def tokens(least, most):
        return [rng.randrange(3, 3 + distinct) for _ in range(rng.randint(least, most))]

    turns, sequences = [], []
    for _ in range(count):
        parent = rng.choice([None, None, rng.randrange(len(turns))]) if turns else None
        inherited = [] if parent is None else sequences[parent]
        context = list(rng.choice(sequences)) if sequences else tokens(200, 400)
        if context[: len(inherited)] == inherited:
            context = context[len(inherited) :]
        for _ in range(rng.randint(0, 2)):
            at = rng.choice([0, rng.randint(0, len(context))])
            context[at : at + rng.randint(0, 50)] = tokens(0, 40)
        turns.append(turn(context + tokens(1, 40), tokens(1, 20), parent))
        sequences.append(inherited + turns[-1].context_ids + turns[-1].sampled_ids)
    return turns
