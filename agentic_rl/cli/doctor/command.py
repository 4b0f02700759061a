"""The command. Its output is meant to be pasted into a bug report."""

import argparse
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec

from agentic_rl.core.errors import UserError


def doctor(argv: Sequence[str]) -> None:
    flags = _parse(argv)
    _require_torch()
    from agentic_rl.cli.doctor import installation
    from agentic_rl.devices.selection import DEVICES, local_device

    # On a machine set up for Ascend, a missing NPU is the thing to report.
    wanted = flags.device or ("npu" if find_spec("torch_npu") else None)
    device = DEVICES[wanted] if wanted else local_device("auto")
    print(installation.describe_host())
    if device.count() != 0:
        print(f"{device.kind}: {device.describe()}")
    if not installation.report(device):
        raise UserError(f"this installation cannot train on {device.kind}")
    if flags.self_test:
        from agentic_rl.cli.doctor.self_test import self_test

        self_test(device, flags.overrides)
    else:
        print(f"Ready to train on {device.kind}. Add --self-test to check what it computes.")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="agentic_rl doctor",
        description="Report the installed versions, and what is missing.",
        allow_abbrev=False,
    )
    parser.add_argument("--device", choices=["cpu", "cuda", "npu"], help="default: what is present")
    parser.add_argument(
        "--self-test",
        action="store_true",
        help="also check gradients, sleep and wake, weight sync and resume on tiny models",
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="a config key for the self-test"
    )
    flags = parser.parse_intermixed_args(argv)
    if flags.overrides and not flags.self_test:
        parser.error("key=value is for --self-test")
    return flags


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        hint = ""
        if find_spec("torch_npu"):
            hint = (
                f". torch_npu {version('torch_npu')} needs the CPU build of its own torch, and "
                "CANN's libraries: source /usr/local/Ascend/ascend-toolkit/set_env.sh"
            )
        raise UserError(f"torch cannot be imported: {error.__cause__ or error}{hint}") from error
