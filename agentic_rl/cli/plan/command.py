"""The command."""

import argparse
from collections.abc import Sequence

from agentic_rl.cli.adapting import adapted
from agentic_rl.cli.check.plan import describe_layout
from agentic_rl.cli.inputs import open_model
from agentic_rl.cli.messages import warn
from agentic_rl.cli.plan.estimator import Estimator
from agentic_rl.cli.plan.hardware import find_hardware
from agentic_rl.cli.plan.search import RANKING, Search
from agentic_rl.cli.plan.table import describe_footprint
from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.config.load import Job
from agentic_rl.config.schema import defaults
from agentic_rl.core.errors import UserError
from agentic_rl.trainers.dry_run.job import CannotRunDryError
from agentic_rl.weights.hub import model_folder


def plan(job: Job, flags: argparse.Namespace) -> None:
    if job.config.is_training_free:
        raise UserError("training_free_grpo trains no weights, so it has no layout to plan")
    hardware = find_hardware(job.config, flags)
    config = adapted(job, hardware.supply)
    config = with_backend_chosen(config, hardware.supply.device, warn, is_here=hardware.is_here)
    model = open_model(config, is_plugin=False, downloads_weights=False)
    teachers = {
        name: model_folder(config.distillation.teachers[name], config.model.hub, with_weights=False)
        for name in config.teachers_in_use
    }
    estimator = Estimator(model, teachers, hardware, model.context_tokens, stops_when_full=True)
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
