"""The `agentic_rl` command. Heavy imports wait until the arguments and the config are sound."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from agentic_rl.cli.convert_flags import parse_convert
from agentic_rl.core.errors import UserError

_EXAMPLES = """\
examples:
  agentic_rl --config-path configs/quickstart.yaml
  agentic_rl --config-path params.yaml trainer.lr=2e-6 run.dir=runs/faster

other commands, each with its own --help:
  agentic_rl convert    between Hugging Face folders and Megatron checkpoints
"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["convert"]:
            _convert(words[1:])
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
    args = _parse(argv)
    from agentic_rl.config.load import load_config

    config = load_config(args.config_path, args.overrides)
    from agentic_rl.cli.train import train

    train(config)


def _convert(argv: Sequence[str]) -> None:
    flags = parse_convert(argv)
    from agentic_rl.cli.convert import convert

    convert(flags)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="agentic_rl",
        description="Train an LLM agent with reinforcement learning. The same command resumes.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config-path", required=True, type=Path, metavar="FILE", help="the run's YAML file"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="replaces a value of the file"
    )
    args = parser.parse_intermixed_args(argv)
    if words := [word for word in args.overrides if "=" not in word and word[:1] != "~"]:
        parser.error(f"unknown command {words[0]!r}; an override is written key=value")
    return args
