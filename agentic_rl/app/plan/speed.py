"""The workload that `plan` assumes for a job that has not been timed."""

import numpy as np

from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.batching.sorted_rows import Work
from agentic_rl.cluster.layout import Layout
from agentic_rl.cluster.step_model import StepEpisodes, Workload
from agentic_rl.config.schema import Config
from agentic_rl.samplers.speed import DecodeSpeed
from agentic_rl.trainers.flops import flops_of_pass, read_cost

_FLOPS, _MEMORY_BYTES_S, _TRANSFER_BYTES_S = 100e12, 1.2e12, 10e9
_SPREAD, _STEPS = 0.8, 3
_STATE_A_WEIGHT = 7  # with its master copy and its moments, over its own bytes
ASSUMPTIONS = (
    "A device is taken to train at 100 TFLOP/s, read its memory at 1.2 TB/s and send 10 GB/s.\n"
    "Replies are log-normal around an eighth of the context, and tools take no time. Then"
)


def assumed_workload(config: Config, layout: Layout, estimator: Estimator) -> Workload:
    memory, context = estimator.sampler(config, layout), estimator.episode_tokens
    token_bytes = (memory.awake - memory.weights) / (cache_tokens := memory.cache_tokens or np.inf)
    speed = DecodeSpeed(memory.weights / _MEMORY_BYTES_S, token_bytes / _MEMORY_BYTES_S)
    cost, rng, size = (
        read_cost(estimator.model.folder),
        np.random.default_rng(0),
        config.rollout.group_size,
    )
    prompt, has_adapters = context / 32, bool(config.trainer.lora_rank)

    def step() -> StepEpisodes:
        group = np.arange(config.rollout.tasks_per_step).repeat(size)
        tokens = rng.lognormal(np.log(context / 8), _SPREAD, len(group)).clip(1, context - prompt)
        works = (Work(n + prompt / size, (n + prompt) ** 2 / 2, n) for n in tokens)
        flops = [
            flops_of_pass(cost, w, trains=True, has_frozen_weights=has_adapters) for w in works
        ]
        contexts = prompt + np.stack([0 * tokens, tokens])
        return StepEpisodes(group, tokens, contexts, 0 * tokens, np.array(flops) / _FLOPS)

    sync_s = memory.weights * layout.replica_size / _TRANSFER_BYTES_S
    offload_s = _STATE_A_WEIGHT * sync_s / layout.trainer.ranks
    return Workload([step() for _ in range(_STEPS)], speed, sync_s, offload_s, cache_tokens)
