"""`agentic_rl plan`: trying layouts from the best down, until one fits."""

import argparse
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from agentic_rl.app.layout import check_trainer_split, describe_layout, describe_split, fit_layout
from agentic_rl.app.model_inputs import open_architecture, open_model
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import (
    GIB,
    Footprint,
    cache_problem,
    describe_footprint,
    find_hardware,
    process_bytes,
)
from agentic_rl.app.setup import adapted, open_models, with_sampler_chosen
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.load import Job, describe_errors
from agentic_rl.config.schema import Config, defaults
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.trainers.dry_run.job import CannotRunDryError

_MOST_REPETITION = 1.3
RANKING = (
    "The best layout has the fewest devices for each copy of the model, of those that fit and\n"
    f"compute at most {_MOST_REPETITION}x the prefix forest's tokens. Among equals, tensor "
    "parallelism within\na node comes first, then pipeline, then context."
)


def plan(job: Job, flags: argparse.Namespace) -> None:
    if not job.config.method.trains_weights:
        raise UserError(f"{job.config.algorithm.name} trains no weights, so it needs no layout")
    hardware = find_hardware(job.config, flags)
    config = adapted(job, hardware.available)
    config = with_sampler_chosen(config, hardware.available.device, is_here=hardware.is_here)
    model = open_model(config, is_plugin=False, downloads_weights=False)
    models = open_models(config, model, None, downloads_weights=False)
    estimator = Estimator(model, models, hardware, model.context_tokens, stops_when_full=True)
    print(f"{RANKING}\n", flush=True)
    search = Search(config, _fixed_keys(flags.overrides), estimator, _say)
    try:
        best, footprint = search.best()
    except CannotRunDryError as error:
        raise UserError(f"{config.model.path} cannot take a dry run: {error}") from None
    print(describe_layout(best.config, best.layout))
    print(describe_footprint(footprint))
    print(" ".join(f"{key}={'null' if v is None else v}" for key, v in best.values.items()))


def _say(line: str) -> None:
    print(line, flush=True)


def _fixed_keys(overrides: Sequence[str]) -> set[str]:
    """Set on the command line, by themselves or in a mapping for their section."""
    fixed = set()
    for target, _, value in (word.lstrip("+").partition("=") for word in overrides):
        inside = (key for key in defaults() if key.startswith(f"{target}."))
        fixed |= {target, *(key for key in inside if key.partition(".")[2] in value)}
    return fixed


@dataclass(frozen=True)
class Candidate:
    values: dict[str, Any]  # by dotted key
    config: Config  # with those values
    layout: Layout


@dataclass(frozen=True)
class Search:
    config: Config
    fixed: Collection[str]  # keys that keep the config's value
    estimator: Estimator
    say: Callable[[str], None]

    def best(self) -> tuple[Candidate, Footprint]:
        wasteful, problem = [], None
        candidates = self._with_room_to_sample(self._ranked())
        for split, alike in groupby(candidates, lambda one: one.layout.trainer):
            if isinstance(found := self._first_to_fit(list(alike)), str):
                problem = found
            elif (repetition := found[1].repetition) <= _MOST_REPETITION:
                return found
            else:
                self.say(f"{describe_split(split)} fits, but computes {repetition:.1f}x the tokens")
                wasteful.append(found)
        if wasteful:
            return min(wasteful, key=lambda found: round(found[1].repetition, 1))
        raise UserError(
            f"no layout fits episodes of {self.estimator.episode_tokens:,} tokens. Use more "
            "devices, LoRA or a smaller model, or lower rollout.max_context_tokens. "
            f"In the last layout, {problem}"
        )

    def _first_to_fit(self, alike: list[Candidate]) -> tuple[Candidate, Footprint] | str:
        """Of candidates that differ only in their samplers; or else why none fits."""
        job, estimator = (alike[0].config, alike[0].layout), self.estimator
        least, room = estimator.least_bytes(*job), estimator.room_bytes(*job)
        if least > room:
            return f"training needs over {least / GIB:.1f} GiB, and has {max(0, room) / GIB:.1f}"
        try:
            for candidate in alike:
                found = self._with_room_to_save(candidate)
                if not (problem := found[1].problem()):
                    return found
        except torch.OutOfMemoryError as error:
            problem = f"training runs out of memory: {error}"
        assert problem
        split = describe_split(alike[0].layout.trainer)
        self.say(f"{split} does not fit, as {problem.partition(';')[0]}")
        return problem

    def _with_room_to_sample(self, candidates: list[Candidate]) -> list[Candidate]:
        def problem(candidate: Candidate) -> str | None:
            sampler = self.estimator.sampler(candidate.config, candidate.layout)
            return cache_problem(sampler, self.estimator.episode_tokens)

        if roomy := [candidate for candidate in candidates if not problem(candidate)]:
            return roomy
        largest = max(candidates, key=lambda candidate: candidate.layout.replica_size)
        raise UserError(
            f"no layout fits. With rollout.tensor_parallel={largest.layout.replica_size}, "
            f"{problem(largest)}"
        )

    def _with_room_to_save(self, candidate: Candidate) -> tuple[Candidate, Footprint]:
        """A sampler is awake while the trainer saves, so it may have to take less."""
        config, layout, key = candidate.config, candidate.layout, "rollout.memory_fraction"
        footprint = self.estimator.footprint(config, layout)
        trainer = max(footprint.phases[name].trainer for name in ("rollout", "save"))
        taken = (trainer + process_bytes(layout.device)) / self.estimator.hardware.device_bytes
        fraction = math.floor(100 * (1 - taken)) / 100
        shares = layout.device.is_accelerator and layout.takes_turns
        is_free = shares and SAMPLERS[config.rollout.backend].uses(key) and key not in self.fixed
        if not is_free or not 0 < fraction < config.rollout.memory_fraction:
            return candidate, footprint
        config = config.with_values({key: fraction})
        lowered = Candidate(candidate.values | {key: fraction}, config, layout)
        return lowered, self.estimator.footprint(config, layout)

    def _ranked(self) -> list[Candidate]:
        """Every layout that a run would accept."""
        model, hardware = self.estimator.model.architecture, self.estimator.hardware
        paths = filter(None, (spec.path for spec in self.estimator.models.values()))
        teachers = [open_architecture(self.config, Path(path)) for path in paths]
        candidates, refusals = [], []
        for values in self._combinations():
            try:
                config = self.config.with_values(values)
                layout = fit_layout(config, model, hardware.available)
                for teacher in teachers:
                    check_trainer_split(layout, teacher)
                candidates.append(Candidate(values, config, layout))
            except ValidationError as error:
                refusals.append(describe_errors(error.errors()))
            except UserError as error:
                refusals.append(str(error))
        if not candidates:
            raise UserError(f"no layout suits the model and the devices: {refusals[0]}")
        return sorted(candidates, key=self._rank)

    def _combinations(self) -> Iterator[dict[str, Any]]:
        config, hardware = self.config, self.estimator.hardware
        model, nodes = self.estimator.model.architecture, hardware.available.free or (1,)
        devices, own = sum(nodes), config.flat()
        in_a_node = _divisors(hardware.node_size)
        # A disaggregated trainer has only some of the devices.
        up_to_all = _divisors(devices) if config.cluster.placement == "colocated" else None
        splits = up_to_all or range(1, devices)
        choices: dict[str, Any] = {
            "trainer.tensor_parallel": in_a_node,
            "trainer.context_parallel": _dividing(splits, model, "num_attention_heads"),
            "trainer.pipeline_parallel": splits,
            "trainer.expert_parallel": [n for n in splits if (expert_count(model) or 1) % n == 0],
            "rollout.tensor_parallel": in_a_node,
        }
        backends = config.components().values()
        choices |= {key: [1] for key in choices if not any(b.uses(key) for b in backends)}
        if not hardware.is_one_memory:
            choices["cluster.devices"] = [devices]
        if len(nodes) > 1 and not config.cluster.address:
            choices["cluster.address"] = ["auto"]
        if config.trainer.virtual_pipeline_parallel > 1:
            choices["trainer.virtual_pipeline_parallel"] = [1]
        choices |= {key: [own[key]] for key in choices if key in self.fixed}
        return (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))

    def _rank(self, candidate: Candidate) -> tuple[float, ...]:
        """The lowest is the best."""
        split, replica = candidate.layout.trainer, candidate.layout.replica_size
        node = self.estimator.hardware.node_size
        # Experts are spread over a whole node, and further only if they have to be.
        experts = (split.expert > node, abs(split.expert - node))
        # The smallest replica whose cache holds a whole group, or else the largest.
        cache = self.estimator.sampler(candidate.config, candidate.layout).cache_tokens
        group = self.config.rollout.group_size * self.estimator.episode_tokens
        sampler = (0, replica) if cache is None or cache >= group else (1, -replica)
        copy = split.tensor * split.context * split.pipeline
        return copy, -split.tensor, split.context, *experts, *sampler


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _dividing(numbers: Any, model: Any, size: str) -> list[int]:
    return [n for n in numbers if getattr(model, size, 1) % n == 0]
