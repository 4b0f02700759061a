"""`agentic_rl doctor`: what is installed, in a form that can be pasted into a bug report."""

import argparse
import platform
from importlib import import_module
from importlib.metadata import requires, version
from importlib.util import find_spec
from itertools import chain
from typing import TYPE_CHECKING

from packaging.requirements import Requirement

from agentic_rl.devices.packages import Package, first_problem, installed_version
from agentic_rl.errors import UserError

if TYPE_CHECKING:  # it loads torch, whose failure to load is for this module to explain
    from agentic_rl.devices.device import Device

# Packages that pip can leave unable to load, and the usual cause on Ascend.
_FRAGILE = {
    "torch": "torch_npu needs the CPU build of torch, and a shell that has run CANN's set_env.sh",
    "pyarrow": "MindSpeed's numpy needs `pip install 'pyarrow<26'`",
}
# As in constraints.txt. A device's own packages take precedence.
TESTED = {
    "torch": "2.13.0",
    "transformers": "5.27.1",
    "megatron-core": "0.16.1",
    "ray": "2.61.0",
    "numpy": "2.3.5",
}


def doctor(flags: argparse.Namespace) -> None:
    if flags.model:
        from agentic_rl.app.doctor.api_check import check_api

        check_api(flags.model)
    else:
        _check_machine(flags)


def _check_machine(flags: argparse.Namespace) -> None:
    _require_imports()
    from agentic_rl.devices.selection import DEVICES, local_device

    # On a machine set up for Ascend, a missing NPU is the thing to report.
    wanted = flags.device or ("npu" if find_spec("torch_npu") else None)
    device = DEVICES[wanted] if wanted else local_device("auto")
    print(describe_host())
    if device.count() != 0:
        print(f"{device.kind}: {device.describe()}")
    if not report(device):
        raise UserError(f"this installation cannot train on {device.kind}")
    if flags.self_test:
        from agentic_rl.app.doctor.self_test import self_test

        self_test(device, flags.overrides)
    else:
        print(f"Ready to train on {device.kind}. Add --self-test to check what it computes.")


def _require_imports() -> None:
    for name, on_ascend in _FRAGILE.items():
        try:
            import_module(name)
        except (ImportError, OSError, RuntimeError) as error:
            hint = f". {on_ascend}" if find_spec("torch_npu") else ""
            cause = error.__cause__ or error
            raise UserError(f"{name} cannot be imported: {cause}{hint}") from error


def describe_host() -> str:
    python = platform.python_version()
    return f"agentic_rl {version('agentic_rl')} on Python {python}, {platform.platform()}"


def report(device: "Device") -> bool:
    """Print it, and return whether a run can start."""
    from agentic_rl.samplers.config import SAMPLERS

    needed = list({p.name: p for p in (*_dependencies(), *device.packages)}.values())
    print(f"\n{'package':<16}{'installed':<20}expected")
    samplers = {name: SAMPLERS[name].packages(device) for name in SAMPLERS.built_in}
    for package in chain(needed, *samplers.values()):
        print(_row(package))
    problems = [problem for package in needed if (problem := package.problem())]
    if device.count() == 0:
        problems.append(f"torch sees no {device.ray_resource}; check the driver and its packages")
    print()
    for problem in problems:
        print(f"problem: {problem}")
    for name, packages in samplers.items():
        if lacking := first_problem(packages):
            print(f"note: the {name} sampler cannot run, as {lacking}")
    return not problems


def _dependencies() -> list[Package]:
    declared = (Requirement(text) for text in requires("agentic_rl") or ())
    ranges = {needed.name: str(needed.specifier) for needed in declared if not needed.marker}
    return [
        Package(name, tested, ranges[name], f"`pip install {name}=={tested}` installs it")
        for name, tested in TESTED.items()
    ]


def _row(package: Package) -> str:
    installed = installed_version(package.name) or "-"
    differs = not package.problem() and installed.partition("+")[0] != package.expected
    remark = "allowed, but not what we test" if differs else ""
    return f"{package.name:<16}{installed:<20}{package.expected:<16}{remark}".rstrip()
