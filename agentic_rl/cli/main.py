"""The `agentic_rl` command. Heavy imports wait until the arguments and the config are sound."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from agentic_rl.app.doctor.command import doctor
from agentic_rl.app.init import init
from agentic_rl.app.signals import INTERRUPTED, SecondSignal, interrupting
from agentic_rl.cli.flags import (
    config_parser,
    eval_parser,
    export_parser,
    init_parser,
    job_parser,
    parse,
    parse_convert,
    parse_doctor,
    report_parser,
    rollout_parser,
    sizing_parser,
)
from agentic_rl.errors import StoppedError, UserError
from agentic_rl.runtime.redaction import redact_console

if TYPE_CHECKING:
    from agentic_rl.config.load import Job

RESUMABLE = os.EX_TEMPFAIL  # 75
_POLICY_FOLDERS = ("", "*/", "checkpoints/*/policy/")  # where an embodied run has its policy
_TRAINS = "Train an LLM agent with reinforcement learning. The same command resumes."
_CHECKS = "Check the config, the data, the chat template and the agent, and print the plan."
_PLANS = "Find the best layout that fits a cluster, and print its memory and its overrides."
_SERVES = "Serve the model over HTTP, and train it on feedback. The same command resumes."
_PREPROCESSES = "Tokenize tasks from a MindSpeed-RL data config."
_EXAMPLES = """\
examples:
  agentic_rl init my_agent
  agentic_rl --config-path my_agent/params.yaml
  agentic_rl --config-path params.yaml trainer.lr=2e-6 run.dir=runs/faster

other commands, each with its own --help:
  agentic_rl init         a new project: an agent, its tasks and a config
  agentic_rl check        a config, its data and its agent, with no device
  agentic_rl plan         the best parallel layout that fits a cluster
  agentic_rl rollout      a few episodes in one process, token for token
  agentic_rl eval         the agent's scores, with a checkpoint or a remote model
  agentic_rl serve        the model over HTTP, learning from feedback
  agentic_rl report       one HTML page with the curves and episodes of one run or several
  agentic_rl export       any checkpoint, or the best model, as a Hugging Face folder
  agentic_rl convert      between Hugging Face folders and Megatron checkpoints
  agentic_rl preprocess   tasks into MindSpeed-RL's tokenized data set
  agentic_rl doctor       what is installed, and whether it computes correctly
"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    redact_console()
    command = _COMMANDS[words.pop(0)] if words and words[0] in _COMMANDS else _train
    try:
        with interrupting():
            command(words)
    except StoppedError as stop:
        print(f"agentic_rl: {stop}", file=sys.stderr)
        return RESUMABLE
    except UserError as error:
        print(f"agentic_rl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"agentic_rl: {INTERRUPTED}", file=sys.stderr)
        # A run is interrupted like this only while it has nothing unsaved, or by a second signal.
        is_saved = command in (_train, _serve) and not isinstance(interrupt, SecondSignal)
        return RESUMABLE if is_saved else 1
    return 0


def _train(argv: Sequence[str]) -> None:
    parser = job_parser("", _TRAINS, _EXAMPLES)
    parser.add_argument(
        "--version", action="version", version=f"agentic_rl {version('agentic_rl')}"
    )
    flags = parse(parser, argv)
    from agentic_rl.app.jobs import train_job

    if job := _open_or_run("train", flags):
        train_job(job)


def _check(argv: Sequence[str]) -> None:
    flags = parse(sizing_parser("check", _CHECKS), argv)
    if not (job := _open_or_run("check", flags)):
        return
    _start_dry_runs(job)
    from agentic_rl.app.check.command import check

    check(job, flags)


def _plan(argv: Sequence[str]) -> None:
    flags = parse(sizing_parser("plan", _PLANS), argv)
    job = _open(flags, usual={"data.train": "", "agent.path": ""})
    _start_dry_runs(job)
    from agentic_rl.app.plan.command import plan
    from agentic_rl.app.start_model import with_checkpoint_as_folder

    with with_checkpoint_as_folder(job.config, with_weights=False) as config:
        plan(replace(job, config=config), flags)


def _start_dry_runs(job: "Job") -> None:
    """Starts the dry runs' process, which imports the trainers while this imports the command."""
    if job.config.method.trains_weights:
        from agentic_rl.trainers.dry_run.process import warm_up

        warm_up()


def _rollout(argv: Sequence[str]) -> None:
    job = _open(flags := parse(rollout_parser(), argv))
    from agentic_rl.app.rollout import rollout

    rollout(job.config, flags)


def _eval(argv: Sequence[str]) -> None:
    flags = parse(eval_parser(), argv)
    if not (job := _open_or_run("evaluate", flags, usual={"data.train": ""})):
        return
    from agentic_rl.app.evaluate import evaluate

    evaluate(job.config, flags)


def _serve(argv: Sequence[str]) -> None:
    flags = parse(config_parser("serve", _SERVES), argv)
    from agentic_rl.app.jobs import train_job
    from agentic_rl.loop.config import ENDLESS
    from agentic_rl.methods.registry import DEFAULT_SERVED_METHOD

    usual = {"agent.path": "", "algorithm.name": DEFAULT_SERVED_METHOD, "run.steps": ENDLESS}
    fixed = {"data.train": "", "gateway.enabled": True, "rollout.replay": None}
    train_job(_open(flags, usual=usual, fixed=fixed))


def _report(argv: Sequence[str]) -> None:
    flags = report_parser().parse_intermixed_args(argv)
    from agentic_rl.app.report import report

    report(flags)


def _export(argv: Sequence[str]) -> None:
    flags = export_parser().parse_args(argv)
    if any(any(flags.run.glob(f"{folder}policy.json")) for folder in _POLICY_FOLDERS):
        from agentic_rl.app.embodied.saved import export
    else:
        from agentic_rl.app.export import export

    export(flags)


def _convert(argv: Sequence[str]) -> None:
    flags = parse_convert(argv)
    from agentic_rl.app.convert import convert

    convert(flags)


def _preprocess(argv: Sequence[str]) -> None:
    args = parse(config_parser("preprocess", _PREPROCESSES), argv)
    from agentic_rl.app.preprocess import load_preprocess_config, preprocess

    preprocess(load_preprocess_config(args.config_path, args.overrides))


_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "init": lambda argv: init(init_parser().parse_args(argv).folder),
    "check": _check,
    "plan": _plan,
    "rollout": _rollout,
    "eval": _eval,
    "serve": _serve,
    "report": _report,
    "export": _export,
    "convert": _convert,
    "preprocess": _preprocess,
    "doctor": lambda argv: doctor(parse_doctor(argv)),
}


def _open_or_run(command: str, flags: argparse.Namespace, **values: dict[str, Any]) -> "Job | None":
    """Returns a language model's job. One with `env` is run here instead, by its own command."""
    from agentic_rl.config.load import EmbodiedJobError

    try:
        return _open(flags, **values)
    except EmbodiedJobError as found:
        job = found
    from agentic_rl.app.embodied.job import run_command

    run_command(command, job, flags)
    return None


def _open(flags: argparse.Namespace, **values: dict[str, Any]) -> "Job":
    from agentic_rl.app.jobs import open_job
    from agentic_rl.config.load import ConfigText

    source = flags.config_path or ConfigText("{}")
    return open_job(source, flags.overrides, getattr(flags, "model", None), **values)
