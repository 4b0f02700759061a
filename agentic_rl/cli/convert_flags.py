"""The flags of `agentic_rl convert`, which are those of MindSpeed-LLM's `convert_ckpt.py`."""

import argparse
from collections.abc import Sequence
from pathlib import Path

# What these would say is read from the model, or cannot change the result.
_IGNORED_SWITCHES = (
    *("--use-mcore-models", "--add-qkv-bias", "--add-dense-bias"),
    *("--no-checking", "--load-hf-from-config"),
)
_IGNORED_OPTIONS = (
    *("--model-type-hf", "--tokenizer-model", "--vocab-file", "--ckpt-cfg-path"),
    *("--loader", "--saver", "--megatron-path", "--max-queue-size"),
)


def parse_convert(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="agentic_rl convert",
        description="Convert between Hugging Face folders and Megatron checkpoints of any layout.",
        epilog="convert_ckpt.py's flags that describe the model are accepted, and not needed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--load-dir", required=True, help="a checkpoint, a Hugging Face folder, or a hub name")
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
        add(f"--target-{kind}-parallel-size", type=_size, default=1, metavar="N")
    add("--num-layers-per-virtual-pipeline-stage", type=_size, metavar="N")
    add("--num-layer-list", type=_counts, default=(), metavar="N,N", help="for each stage")
    add("--noop-layers", type=_counts, default=(), metavar="N,N", help="places to leave empty")
    add("--make-vocab-size-divisible-by", type=_size, default=1, metavar="N")
    add("--moe-grouped-gemm", action="store_true", help="a rank's experts in two tensors")
    add("--moe-tp-extend-ep", action="store_true", help="tensor-parallel ranks get whole experts")


def _size(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _counts(text: str) -> tuple[int, ...]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text!r} is not whole numbers between commas")
    return tuple(map(int, text.split(",")))
