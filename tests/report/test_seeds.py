import math

from agentic_rl.report.seeds import mean_curves, seed_sets


def config(seed, **others):
    return {"run.seed": str(seed), "run.dir": f"runs/{seed}{others}", **others}


def test_only_runs_that_differ_in_nothing_but_their_seeds_are_a_set():
    configs = [config(0), config(0, lr="2"), config(1), config(0), config(1, lr="3"), {}, {}]
    assert seed_sets(configs) == [[0, 2]]


def test_a_mean_has_the_steps_of_all_a_gap_for_a_nan_and_a_zero_for_an_absent_cause():
    def rows(values, **more):
        return [{"step": n, "a": a, "episodes/total": 4, **more} for n, a in enumerate(values)]

    found = mean_curves([rows([1, 2, 3]), rows([3, math.nan], **{"episodes/failed/Oops": 2})])
    assert found["a"] == {"x": [0, 1], "y": [2, None], "spread": [1.41421, None], "pooled": 1}
    assert found["episodes/failed/Oops"]["y"] == [1, 1]
