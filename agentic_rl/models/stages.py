"""Which of a model's layers each stage of a pipeline holds."""

from itertools import accumulate, pairwise

from agentic_rl.core.parallelism import Parallelism


def layer_counts(layers: int, runs: int) -> tuple[int, ...]:
    """Returns the length of each run of layers, in the order that they compute.

    The embedding and the head count as a layer each, so the layers left over from an even split
    go between them. They go to late stages first, as those hold the fewest micro-batches.
    """
    each, spare = divmod(layers, runs)
    longer = range(runs - 1 - spare, runs - 1)
    return tuple(each + (run in longer) for run in range(runs))


def layers_by_stage(layers: int, parallelism: Parallelism) -> list[list[int]]:
    """Returns each stage's layers. With virtual stages, the runs are dealt out in turn."""
    stages = parallelism.pipeline
    counts = layer_counts(layers, stages * parallelism.virtual_pipeline)
    runs = [range(*ends) for ends in pairwise(accumulate(counts, initial=0))]
    return [[layer for run in runs[stage::stages] for layer in run] for stage in range(stages)]
