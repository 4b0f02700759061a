"""`agentic_rl plan`: trying layouts from the best down, until one fits."""

import argparse
import json
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from transformers import PreTrainedConfig

from agentic_rl.app.layout import check_trainer_split, describe_layout, describe_split, fit_layout
from agentic_rl.app.model_inputs import open_architecture, open_model
from agentic_rl.app.placements import describe_predictions, predictions
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import (
    GIB,
    Footprint,
    cache_problem,
    describe_footprint,
    find_hardware,
    host_problem,
    process_bytes,
)
from agentic_rl.app.plan.speed import ASSUMPTIONS, assumed_workload
from agentic_rl.app.role_models import open_role_models, trainer_roles
from agentic_rl.app.setup import adapted, open_models, with_sampler_chosen
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.load import Job, describe_errors
from agentic_rl.config.schema import Config, defaults
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.trainers.config import TRAINERS
from agentic_rl.trainers.dry_run.job import CannotRunDryError

_MOST_REPETITION = 1.3
_ADAM_ON_HOST = "trainer.adam_on_host"
_SAMPLER_KEYS = ("rollout.tensor_parallel", "rollout.expert_parallel")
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
    models |= trainer_roles(config, open_role_models(config, downloads_weights=False))
    estimator = Estimator(model, models, hardware, model.context_tokens, stops_when_full=True)
    print(f"{RANKING}\n", flush=True)
    search = Search(config, _fixed_keys(flags.overrides), estimator, _say)
    try:
        best, footprint = search.best()
    except CannotRunDryError as error:
        raise UserError(f"{config.model.path} cannot take a dry run: {error}") from None
    print(describe_layout(best.config, best.layout))
    print(describe_footprint(footprint))
    if config.cluster.placement == "auto" and best.layout.device.is_accelerator:
        workload = assumed_workload(best.config, best.layout, estimator)
        found = predictions(best.config, model.architecture, hardware.available, workload)
        print(f"{ASSUMPTIONS}\n{describe_predictions(found)}\n")
    print(" ".join(f"{key}={_as_yaml(value)}" for key, value in best.values.items()))


def _as_yaml(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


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
        found = self._search({})
        if isinstance(found, str) and self._may_move_adam:
            self.say("Nothing fits with Adam's state on the devices, so it goes to the host.")
            found = self._search({_ADAM_ON_HOST: True})
        if isinstance(found, str):
            raise UserError(
                f"no layout fits episodes of {self.estimator.episode_tokens:,} tokens. Use more "
                "devices, LoRA or a smaller model, or lower rollout.max_context_tokens. "
                f"In one layout, {found}"
            )
        return found

    @property
    def _may_move_adam(self) -> bool:
        keys, device = self.config.trainer, self.estimator.hardware.available.device
        is_free = _ADAM_ON_HOST not in self.fixed and not keys.adam_on_host
        return is_free and TRAINERS[keys.backend].has_own_layers and device.is_accelerator

    def _search(self, given: dict[str, Any]) -> tuple[Candidate, Footprint] | str:
        """Returns the best layout with these values, or else why one does not fit."""
        wasteful, doubtful, problem, hopeless = [], [], "", ""
        for _, group in groupby(self._ranked(given), lambda one: one.layout.trainer):
            job = (every := list(group))[0].config, every[0].layout
            if why := self._why_hopeless(*job):
                hopeless = why  # the problem of a layout that came nearer says more
            elif isinstance(alike := self._fitting_the_host(every), str):
                problem = alike
            elif (least := self.estimator.least_repetition(*job)) > _MOST_REPETITION:
                split = describe_split(job[1].trainer)
                self.say(f"{split} would compute at least {least:.2f}x the tokens")
                doubtful.append((round(least, 1), alike))  # dry runs take time, so it waits
            elif isinstance(found := self._first_to_fit(alike), str):
                problem = found
            elif found[1].repetition <= _MOST_REPETITION:
                return found
            else:
                wasteful.append(found)
        return self._least_wasteful(wasteful, doubtful, problem or hopeless)

    def _least_wasteful(
        self,
        wasteful: list[tuple[Candidate, Footprint]],
        doubtful: list[tuple[float, list[Candidate]]],
        problem: str,
    ) -> tuple[Candidate, Footprint] | str:
        """Of those that fit, and those not yet tried, each with the least that it would repeat."""
        for least, alike in sorted(doubtful, key=lambda pair: pair[0]):
            if any(_repetition(one) <= least for one in wasteful):
                break
            if isinstance(found := self._first_to_fit(alike), str):
                problem = found
            else:
                wasteful.append(found)
        return min(wasteful, key=_repetition) if wasteful else problem

    def _why_hopeless(self, config: Config, layout: Layout) -> str | None:
        least, room = (
            self.estimator.least_bytes(config, layout),
            self.estimator.room_bytes(config, layout),
        )
        if least <= room:
            return None
        return f"training needs over {least / GIB:.1f} GiB, and has {max(0, room) / GIB:.1f}"

    def _fitting_the_host(self, alike: list[Candidate]) -> list[Candidate] | str:
        """Those that may fit it, and so are worth a dry run; or else why none does."""
        hardware = self.estimator.hardware
        needs = [self.estimator.least_host_bytes(one.config, one.layout) for one in alike]
        pairs = zip(alike, needs, strict=True)
        fitting = [one for one, needed in pairs if not host_problem(hardware, needed)]
        return host_problem(hardware, min(needs)) or fitting

    def _first_to_fit(self, alike: list[Candidate]) -> tuple[Candidate, Footprint] | str:
        """Of candidates that differ only in their samplers; or else why none fits."""
        split = describe_split(alike[0].layout.trainer)
        try:
            for candidate in alike:
                found = self._with_room_to_save(candidate)
                if not (problem := found[1].problem()):
                    if (repetition := found[1].repetition) > _MOST_REPETITION:
                        self.say(f"{split} fits, but computes {repetition:.1f}x the tokens")
                    return found
        except torch.OutOfMemoryError as error:
            problem = f"training runs out of memory: {error}"
        assert problem
        self.say(f"{split} does not fit, as {problem.partition(';')[0]}")
        return problem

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

    def _ranked(self, given: dict[str, Any]) -> Iterator[Candidate]:
        """Every layout that a run would accept, and whose sampler has room for an episode.

        There may be many thousands, so each is made only when its trainer's split is next.
        """
        (splits, samplers), refusals = self._choices(), list[str]()
        cramped: dict[int, tuple[Candidate, str]] = {}  # by sampler, which no split changes
        has_any = False
        for split in sorted(splits, key=self._split_rank):
            roomy = []
            for number, sampler in enumerate(samplers):
                if number in cramped:
                    continue
                if isinstance(one := self._candidate(split | given | sampler), str):
                    refusals.append(one)
                    continue
                memory = self.estimator.sampler(one.config, one.layout)
                if problem := cache_problem(memory, self.estimator.episode_tokens):
                    cramped[number] = one, problem
                else:
                    roomy.append(one)
            has_any |= bool(roomy)
            yield from sorted(roomy, key=self._sampler_rank)
        if has_any:
            return
        if not cramped:
            raise UserError(f"no layout suits the model and the devices: {refusals[0]}")
        largest, problem = max(cramped.values(), key=lambda pair: self._cache_order(pair[0]))
        sizes = (f"{key}={largest.values[key]}" for key in _SAMPLER_KEYS if key in largest.values)
        raise UserError(f"no layout fits. With {' and '.join(sizes)}, {problem}")

    def _candidate(self, values: dict[str, Any]) -> Candidate | str:
        """Returns it, or else why a run would refuse it."""
        model, available = self.estimator.model.architecture, self.estimator.hardware.available
        try:
            config = self.config.with_values(values)
            layout = fit_layout(config, model, available)
            for teacher in self._teachers:
                check_trainer_split(layout, teacher)
        except ValidationError as error:
            return describe_errors(error.errors())
        except UserError as error:
            return str(error)
        return Candidate(values, config, layout)

    @cached_property
    def _teachers(self) -> list[PreTrainedConfig]:
        paths = filter(None, (spec.path for spec in self.estimator.models.values()))
        return [open_architecture(self.config, Path(path)) for path in paths]

    def _choices(self) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """Returns the values to try for the trainer's keys, and for all the others."""
        config, hardware = self.config, self.estimator.hardware
        model, nodes = self.estimator.model.architecture, hardware.available.free or (1,)
        devices, own = sum(nodes), config.flat()
        in_a_node = _divisors(hardware.node_size)
        # Otherwise the trainer has only some of the devices.
        up_to_all = (
            _divisors(devices) if config.cluster.placement in ("colocated", "auto") else None
        )
        splits = up_to_all or range(1, devices)
        by_experts = [n for n in splits if (expert_count(model) or 1) % n == 0]
        choices: dict[str, Any] = {
            "trainer.tensor_parallel": in_a_node,
            "trainer.context_parallel": _dividing(splits, model, "num_attention_heads"),
            "trainer.pipeline_parallel": splits,
            "trainer.expert_parallel": by_experts,
            "rollout.tensor_parallel": in_a_node,
        }
        if expert_count(model):  # within a node, tensor parallelism splits a sampler's experts
            choices["rollout.expert_parallel"] = [1, *(n for n in by_experts if n > max(nodes))]
        backends = config.components().values()
        choices |= {key: [1] for key in choices if not any(b.uses(key) for b in backends)}
        if not hardware.is_one_memory:
            choices["cluster.devices"] = [devices]
        if len(nodes) > 1 and not config.cluster.address:
            choices["cluster.address"] = ["auto"]
        if config.trainer.virtual_pipeline_parallel > 1:
            choices["trainer.virtual_pipeline_parallel"] = [1]
        choices |= {key: [own[key]] for key in choices if key in self.fixed}
        trainers = _combinations({k: v for k, v in choices.items() if k.startswith("trainer.")})
        others = _combinations({k: v for k, v in choices.items() if not k.startswith("trainer.")})
        # A run would refuse the rest. If that leaves none, its message for the first says why.
        small = [one for one in trainers if hardware.is_one_memory or _ranks_of(one) <= devices]
        return small or trainers[:1], others

    def _split_rank(self, values: dict[str, Any]) -> tuple[float, ...]:
        """The lowest is the best."""
        (tensor, context, pipeline, expert), node = (
            _sizes(values),
            self.estimator.hardware.node_size,
        )
        # Experts are spread over a whole node, and further only if they have to be.
        return tensor * context * pipeline, -tensor, context, expert > node, abs(expert - node)

    def _sampler_rank(self, candidate: Candidate) -> tuple[float, ...]:
        """The smallest replica whose engines each cache a group, or else the largest cache."""
        cache, *sizes = self._cache_order(candidate)
        group = self.config.rollout.group_size * self.estimator.episode_tokens
        return (0, *sizes) if cache >= group else (1, -cache, *(-size for size in sizes))

    def _cache_order(self, candidate: Candidate) -> tuple[float, int, int]:
        layout = candidate.layout
        cache = self.estimator.sampler(candidate.config, layout).cache_tokens
        return math.inf if cache is None else cache, layout.replica_size, layout.sampler.tensor


def _repetition(found: tuple[Candidate, Footprint]) -> float:
    return round(found[1].repetition, 1)


def _combinations(choices: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def _sizes(split: dict[str, Any]) -> list[int]:
    return [
        split[f"trainer.{axis}_parallel"] for axis in ("tensor", "context", "pipeline", "expert")
    ]


def _ranks_of(split: dict[str, Any]) -> int:
    """The fewest that it takes."""
    tensor, context, pipeline, expert = _sizes(split)
    return pipeline * math.lcm(tensor * context, expert)


def _divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def _dividing(numbers: Any, model: Any, size: str) -> list[int]:
    return [n for n in numbers if getattr(model, size, 1) % n == 0]
