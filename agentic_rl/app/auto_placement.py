"""`cluster.placement: auto`: timing the first steps, and moving to a faster placement."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

import torch

from agentic_rl.app.layout import fit_layout
from agentic_rl.app.placements import COLOCATED, Prediction, describe_predictions, predictions
from agentic_rl.app.plan.estimator import Estimator
from agentic_rl.app.plan.footprint import Hardware
from agentic_rl.app.setup import Setup
from agentic_rl.cluster.launch import Cluster
from agentic_rl.cluster.step_timer import StepTimer
from agentic_rl.core.loop import Metrics
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.run_record import PlacementChoice, read_record, write_record
from agentic_rl.trainers.dry_run.job import CannotRunDryError

_TIMED_STEPS = 3  # after one that warms up
_LEAST_GAIN = 0.03
_STARTS_IN_A_MOVE = 2  # saving and loading the checkpoint are taken to last as long as a start


class PlacementChangedError(Exception):
    """Ends the processes, which start again in the recorded placement."""


def placed(setup: Setup) -> Setup:
    """Returns the setup with the recorded choice of layout, if that was for these devices."""
    config, choice = setup.config, read_record(setup.config.run.dir).placement
    if config.cluster.placement != "auto" or not choice or choice.devices != _devices(setup):
        return setup
    if choice.values == COLOCATED:  # as it was timed, where a reward model has its own devices
        return replace(setup, is_placed=True)
    try:
        layout = fit_layout(
            config.with_values(choice.values), setup.inputs.model.architecture, setup.available
        )
    except UserError as error:
        logger.warning(f"the placement is chosen anew, as the last choice no longer fits: {error}")
        return setup
    return replace(setup, layout=layout, is_placed=True)


def timed_steps(setup: Setup, done: int) -> range:
    """Empty unless the placement is still to be chosen."""
    config, steps = setup.config, range(done + 2, done + 2 + _TIMED_STEPS)
    samples = all(stage.config.samples_episodes for stage in setup.stages)
    is_open = config.cluster.placement == "auto" and not setup.is_placed
    return steps if is_open and samples and steps[-1] < config.run.steps else range(0)


async def choose(
    found: list[Prediction],
    steps_left: int,
    move_s: float,
    misfit: Callable[[Prediction], Awaitable[str | None]],
) -> tuple[Prediction, str]:
    """Returns the fastest that fits and is worth a move, with the reasons for the user."""
    [now] = [one for one in found if not one.layout.own_engines]
    lines = [describe_predictions(found)]
    for one in found:
        gain_s = now.step_s - one.step_s
        if gain_s < _LEAST_GAIN * now.step_s:
            lines.append("No other placement that fits is clearly faster, so it stays colocated.")
        elif gain_s * steps_left < move_s:
            lines.append(f"A move takes about {move_s:.0f} s, more than it would save.")
        elif problem := await misfit(one):
            lines.append(f"{one.keys} does not fit: {problem}")
            continue
        else:
            lines.append(f"It moves to {one.keys}, {now.step_s / one.step_s:.2f}x as fast.")
            return one, "\n".join(lines)
        break
    return now, "\n".join(lines)


@dataclass(frozen=True)
class PlacementChooser:
    setup: Setup
    cluster: Cluster
    timer: StepTimer

    async def on_step(self, step: int, metrics: Metrics) -> None:
        setup, timer = self.setup, self.timer
        timer.step_done(step, metrics)
        if step == timer.steps[0] - 1:
            await self.cluster.placement.start_timing()
        if step != timer.steps[-1]:
            return
        config, model = setup.config, setup.inputs.model.architecture
        speed = await self.cluster.placement.decode_speed()
        cache_tokens = self._estimator.sampler(config, setup.layout).cache_tokens or math.inf
        workload = timer.workload(setup.layout, speed, cache_tokens)
        found = await asyncio.to_thread(predictions, config, model, setup.available, workload)
        move_s = _STARTS_IN_A_MOVE * self.cluster.start_s
        best, why = await choose(found, config.run.steps - step, move_s, self._misfit)
        why = f"From steps {timer.steps[0]} to {step}, cluster.placement: auto predicts\n{why}"
        print(why, flush=True)
        choice = PlacementChoice(values=best.values, devices=_devices(setup), why=why)
        record = read_record(config.run.dir).model_copy(update={"placement": choice})
        write_record(config.run.dir, record)
        if best.layout.own_engines:
            raise PlacementChangedError

    @property
    def _estimator(self) -> Estimator:
        setup, model = self.setup, self.setup.inputs.model
        hardware = Hardware(setup.available, self.cluster.device_bytes, is_here=True)
        return Estimator(model, setup.models, hardware, model.context_tokens, stops_when_full=True)

    async def _misfit(self, one: Prediction) -> str | None:
        """Says why a placement does not fit, or returns None.

        With fewer ranks, each holds more of the optimizer.
        """
        if not one.layout.device.is_accelerator:
            return None
        config = self.setup.config.with_values(one.values)
        try:
            footprint = await asyncio.to_thread(self._estimator.footprint, config, one.layout)
        except (CannotRunDryError, torch.OutOfMemoryError) as error:
            return f"its dry run failed, as {error}"
        return footprint.problem()


def _devices(setup: Setup) -> str:
    return f"{setup.layout.devices} x {setup.layout.device.kind}"
