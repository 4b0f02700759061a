"""The commands' arguments. Those of `convert` are those of MindSpeed-LLM's `convert_ckpt.py`."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path

from agentic_rl.config import is_override

# What these would say is read from the model, or cannot change the result.
_IGNORED_SWITCHES = (
    *("--use-mcore-models", "--add-qkv-bias", "--add-dense-bias"),
    *("--no-checking", "--load-hf-from-config"),
)
_IGNORED_OPTIONS = (
    *("--model-type-hf", "--tokenizer-model", "--vocab-file", "--ckpt-cfg-path"),
    *("--loader", "--saver", "--megatron-path", "--max-queue-size"),
)


def _parser(command: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"agentic_rl {command}".strip(),
        description=summary,
        epilog=epilog,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )


def config_parser(command: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
    parser = _parser(command, summary, epilog)
    parser.add_argument(
        "--config-path", type=Path, metavar="FILE", help="the YAML file; verl's keys need none"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="replaces a value of the file"
    )
    return parser


def job_parser(command: str, summary: str, epilog: str = "") -> argparse.ArgumentParser:
    parser = config_parser(command, summary, epilog)
    _add_model_flag(parser)
    return parser


def sizing_parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = job_parser(command, summary)
    parser.add_argument("--nodes", type=_count, metavar="N", help="of the cluster to size for")
    parser.add_argument("--devices-per-node", type=_count, metavar="N", help="on each node")
    parser.add_argument("--device-gib", type=_amount, metavar="GIB", help="a device's memory")
    parser.add_argument("--host-gib", type=_amount, metavar="GIB", help="a node's own memory")
    return parser


def _add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        metavar="PROFILE[:MODEL]",
        help="a model behind an API: deepseek, qwen, gemini, openai, or a profile of your own",
    )


def rollout_parser() -> argparse.ArgumentParser:
    parser = _model_parser("rollout", "Run a few tasks in this process, and show every token.")
    parser.add_argument("--tasks", type=_count, default=2, metavar="N", help="the first N (2)")
    parser.add_argument("--samples", type=_count, default=1, metavar="N", help="of each task (1)")
    parser.add_argument("--save", type=Path, metavar="FILE", help="for rollout.replay to train on")
    return parser


def eval_parser() -> argparse.ArgumentParser:
    parser = _model_parser("eval", "Score the agent on held-out tasks, with 95% intervals.")
    parser.add_argument(
        "--data", action="append", metavar="TASKS", help="in place of data.eval; may be repeated"
    )
    parser.add_argument(
        "--pass-reward", type=float, default=1.0, metavar="R", help="the least that passes (1)"
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="score without and with the library (by default run.dir's), and give the difference",
    )
    return parser


def init_parser() -> argparse.ArgumentParser:
    parser = _parser("init", "Write an agent, its tasks and a config. No file is overwritten.")
    parser.add_argument("folder", type=Path, metavar="DIR", help="made if it does not exist")
    return parser


def report_parser() -> argparse.ArgumentParser:
    parser = _parser(
        "report", "Write one page with the runs' curves and episodes. It opens offline."
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN_DIR", help="several are overlaid"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help="by default report.html: in RUN_DIR for one run, and here for several",
    )
    parser.add_argument(
        "--step",
        action="append",
        type=int,
        default=[],
        metavar="N",
        help="take episodes from this step only, into report_step_N.html; may be repeated",
    )
    return parser


def export_parser() -> argparse.ArgumentParser:
    parser = _parser("export", "Write a run's checkpoint or best model as a Hugging Face folder.")
    parser.add_argument("run", type=Path, metavar="RUN_DIR", help="or a checkpoint's own folder")
    parser.add_argument("--step", type=_step, metavar="N|best", help="default: the newest")
    parser.add_argument(
        "--role-model", default="policy", metavar="NAME", help="a trained one of roles.models"
    )
    parser.add_argument("--output", required=True, type=Path, metavar="DIR", help="new or empty")
    return parser


def _step(text: str) -> int | str:
    if text != "best" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is neither a step's number nor `best`")
    return text if text == "best" else int(text)


def parse_doctor(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser("doctor", "Report the installed versions, and what is missing.")
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], help="default: what is present")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also check gradients, sleep and wake, weight sync and resume on tiny models",
    )
    _add_model_flag(parser)
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="a config key for the self-test"
    )
    flags = parser.parse_intermixed_args(argv)
    if flags.overrides and not flags.self_test:
        parser.error("key=value is for --self-test")
    if flags.model and (flags.self_test or flags.device):
        parser.error("--model tests an API, and goes alone")
    return flags


def parse(parser: argparse.ArgumentParser, argv: Sequence[str]) -> argparse.Namespace:
    if any(word.startswith("--config-name") for word in argv):
        parser.error(
            "leave out verl's --config-name and --config-path; its keys choose the trainer"
        )
    args = parser.parse_intermixed_args(argv)
    if words := [word for word in args.overrides if not is_override(word)]:
        parser.error(f"unknown command {words[0]!r}; an override is written key=value")
    if not args.config_path and not any("actor_rollout_ref." in word for word in args.overrides):
        parser.error("the following arguments are required: --config-path")
    return args


def _model_parser(command: str, summary: str) -> argparse.ArgumentParser:
    parser = job_parser(command, summary)
    parser.add_argument(
        "--library",
        type=Path,
        metavar="PATH",
        help="lessons for the prompt: an experiences.json, or a run's folder for its newest",
    )
    parser.add_argument(
        "--checkpoint",
        type=Path,
        metavar="DIR",
        help="in place of model.path: a checkpoint, a best/, or a run's folder for its newest",
    )
    return parser


def _amount(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a number above 0")
    return float(text)


def _count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def parse_convert(argv: Sequence[str]) -> argparse.Namespace:
    parser = _parser(
        "convert",
        "Convert between Hugging Face folders and Megatron checkpoints of any layout.",
        "convert_ckpt.py's flags that describe the model are accepted, and not needed.",
    )
    add = parser.add_argument
    add(
        "--load-dir",
        required=True,
        help="a model folder or hub name, a run's checkpoint, or Megatron's",
    )
    add("--save-dir", required=True, type=Path, help="a new or empty folder")
    add("--load-model-type", choices=["hf", "mg"], help="default: what --load-dir holds")
    add("--save-model-type", choices=["hf", "mg"], default="mg", help="default: mg")
    add("--hf-cfg-dir", help="the original model, for its config and tokenizer")
    add("--params-dtype", choices=["bf16", "fp16", "fp32"], help="default: as it is")
    _add_layout_flags(parser)
    for flag in _IGNORED_SWITCHES:
        add(flag, action="store_true", help=argparse.SUPPRESS)
    for flag in _IGNORED_OPTIONS:
        add(flag, help=argparse.SUPPRESS)
    add("--model-type", choices=["GPT"], help=argparse.SUPPRESS)
    add("--ckpt-format", choices=["torch"], help=argparse.SUPPRESS)
    add("--spec", nargs="*", help=argparse.SUPPRESS)
    return parser.parse_args(argv)


def _add_layout_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the layout to write").add_argument
    for kind in ("tensor", "pipeline", "expert"):
        add(f"--target-{kind}-parallel-size", type=_count, default=1, metavar="N")
    add("--num-layers-per-virtual-pipeline-stage", type=_count, metavar="N")
    add("--num-layer-list", type=_counts, default=(), metavar="N,N", help="for each stage")
    add("--noop-layers", type=_counts, default=(), metavar="N,N", help="places to leave empty")
    add("--make-vocab-size-divisible-by", type=_count, default=1, metavar="N")
    add("--moe-grouped-gemm", action="store_true", help="a rank's experts in two tensors")
    add("--moe-tp-extend-ep", action="store_true", help="tensor-parallel ranks get whole experts")


def _counts(text: str) -> tuple[int, ...]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not whole numbers between commas")
    return tuple(map(int, text.split(",")))
