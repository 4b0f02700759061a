"""The placements that a job could take, and how long a step would be in each."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from transformers import PreTrainedConfig

from agentic_rl.app.layout import fit_layout
from agentic_rl.cluster.layout import SAMPLER, TRAINER, AvailableDevices, Layout
from agentic_rl.cluster.step_model import Shape, Workload, step_seconds
from agentic_rl.config.schema import Config
from agentic_rl.errors import UserError
from agentic_rl.loop.streaming import Streaming

COLOCATED = {"cluster.placement": "colocated"}
_PARTS = 8  # of a step that is streamed in order
_MOST_SPLITS = 16  # that are tried for one placement


@dataclass(frozen=True)
class Prediction:
    values: dict[str, Any]  # that choose the placement, by dotted key
    layout: Layout
    step_s: float

    @property
    def keys(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())


def streaming_of(config: Config, layout: Layout) -> Streaming | None:
    """None if the trainer waits for the whole step."""
    mode, groups = config.cluster.streaming, config.rollout.tasks_per_step
    stages = config.stage_configs()
    is_able = config.draws_tasks and all(own.method.can_stream(own) for own in stages)
    if mode == "none" or not (is_able and layout.own_engines):
        return None
    if layout.takes_turns and config.cluster.max_staleness:
        return None  # until the step is whole, the shared devices have later steps to sample
    if mode == "auto":  # order is worth waiting for only in a run that would otherwise repeat
        repeats = not (layout.device.is_accelerator or config.cluster.max_staleness)
        mode = "in_order" if repeats else "as_finished"
    # The other engines can then finish the step with no more groups each than they began it with.
    first_wait = max(1, round(groups * (1 - len(layout.own_engines) / layout.engines)))
    if mode == "as_finished":
        return Streaming(None, first_wait)
    to_fill_ranks = layout.trainer.data * layout.trainer.pipeline / config.rollout.group_size
    return Streaming(math.ceil(max(groups / _PARTS, to_fill_ranks)), first_wait)


def predictions(
    config: Config, model: PreTrainedConfig, available: AvailableDevices, workload: Workload
) -> list[Prediction]:
    """Returns the fastest first. The workload's speeds are those of the config's own layout."""
    timed = fit_layout(config, model, available)
    found = [
        Prediction(values, layout, step_seconds(workload, _shape(config, layout, timed)))
        for values, layout in _layouts(config, model, available, timed)
    ]
    return sorted(found, key=lambda one: one.step_s)


def describe_predictions(found: list[Prediction]) -> str:
    """A line for the best split of each placement."""
    best = {one.values["cluster.placement"]: one for one in reversed(found)}
    in_order = sorted(best.values(), key=lambda one: one.step_s)
    return "\n".join(f"{one.step_s:>10,.1f} s a step with {one.keys}" for one in in_order)


def _layouts(
    config: Config, model: PreTrainedConfig, available: AvailableDevices, timed: Layout
) -> Iterator[tuple[dict[str, Any], Layout]]:
    """Each role keeps its parallelism, and only the number of its copies changes."""
    yield COLOCATED, timed
    devices = max(timed.roles[role].devices.stop for role in (TRAINER, SAMPLER))
    sizes = {
        "disaggregated": ("rollout.replicas", config.rollout.replicas),
        "hybrid": ("cluster.trainer_devices", "auto"),
    }
    for placement, (key, given) in sizes.items():
        accepted = []
        for size in range(1, max(2, devices)) if given == "auto" else [given]:
            values = {"cluster.placement": placement, key: size}
            with suppress(UserError, ValidationError):  # a run would refuse it
                accepted.append((values, fit_layout(config.with_values(values), model, available)))
        yield from accepted[:: max(1, math.ceil(len(accepted) / _MOST_SPLITS))]


def _shape(config: Config, layout: Layout, timed: Layout) -> Shape:
    streaming, ranks, slowdown = streaming_of(config, layout), float(layout.trainer.ranks), 1.0
    if not layout.device.is_accelerator:  # more processes get fewer cores each
        ranks *= timed.devices / layout.devices
        slowdown = layout.devices / timed.sampler.ranks if layout.own_engines else 1.0
    return Shape(
        ranks,
        layout.engines,
        len(layout.own_engines),
        config.cluster.max_staleness,
        first_wait=streaming.first_wait if streaming else math.inf,
        is_in_order=bool(streaming and streaming.part_size),
        slowdown=slowdown,
    )
