"""The `agentic_rl` command. Heavy imports wait until the arguments and the config are sound."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from agentic_rl.cli.convert_flags import parse_convert
from agentic_rl.cli.doctor.command import doctor
from agentic_rl.cli.messages import warn
from agentic_rl.cli.signals import interrupting
from agentic_rl.core.errors import UserError

_TRAINS = "Train an LLM agent with reinforcement learning. The same command resumes."
_CHECKS = "Check the config, the data, the chat template and the agent, and print the plan."
_EXAMPLES = """\
examples:
  agentic_rl --config-path configs/quickstart.yaml
  agentic_rl --config-path params.yaml trainer.lr=2e-6 run.dir=runs/faster

other commands, each with its own --help:
  agentic_rl check        a config, its data and its agent, with no device
  agentic_rl convert      between Hugging Face folders and Megatron checkpoints
  agentic_rl preprocess   tasks into MindSpeed-RL's tokenized data set
  agentic_rl doctor       what is installed, and whether it computes correctly
"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with interrupting():
            if words and words[0] in _COMMANDS:
                _COMMANDS[words[0]](words[1:])
            else:
                _train(words)
    except UserError as error:
        print(f"agentic_rl: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("agentic_rl: interrupted; the same command resumes", file=sys.stderr)
        return 1
    return 0


def _train(argv: Sequence[str]) -> None:
    args = _parse(argv, "agentic_rl", _TRAINS, _EXAMPLES)
    from agentic_rl.config.load import load_job

    job = load_job(args.config_path, args.overrides)
    from agentic_rl.cli.train import train

    train(job)


def _check(argv: Sequence[str]) -> None:
    args = _parse(argv, "agentic_rl check", _CHECKS)
    from agentic_rl.config.load import load_job

    job = load_job(args.config_path, args.overrides)
    from agentic_rl.cli.check.command import check

    check(job)


def _convert(argv: Sequence[str]) -> None:
    flags = parse_convert(argv)
    from agentic_rl.cli.convert import convert

    convert(flags)


def _preprocess(argv: Sequence[str]) -> None:
    args = _parse(argv, "agentic_rl preprocess", "Tokenize tasks from a MindSpeed-RL data config.")
    from agentic_rl.config.preprocess import load_preprocess_config

    config = load_preprocess_config(args.config_path, args.overrides, warn)
    from agentic_rl.cli.preprocess import preprocess

    preprocess(config)


_COMMANDS = {"check": _check, "convert": _convert, "preprocess": _preprocess, "doctor": doctor}


def _parse(argv: Sequence[str], name: str, summary: str, epilog: str = "") -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog=name,
        description=summary,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config-path", required=True, type=Path, metavar="FILE", help="the YAML file"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="replaces a value of the file"
    )
    args = parser.parse_intermixed_args(argv)
    if words := [word for word in args.overrides if "=" not in word and word[:1] != "~"]:
        parser.error(f"unknown command {words[0]!r}; an override is written key=value")
    return args
