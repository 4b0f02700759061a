"""The machine and its packages, against the versions that we test."""

import platform
from importlib.metadata import requires, version

from packaging.requirements import Requirement

from agentic_rl.devices.device import Device
from agentic_rl.devices.packages import Package, first_problem, installed_version

# As in constraints.txt. A device's own packages take precedence.
TESTED = {
    "torch": "2.13.0",
    "transformers": "5.27.1",
    "megatron-core": "0.16.1",
    "ray": "2.61.0",
    "numpy": "2.3.5",
}


def describe_host() -> str:
    python = platform.python_version()
    return f"agentic_rl {version('agentic_rl')} on Python {python}, {platform.platform()}"


def report(device: Device) -> bool:
    """Print it, and return whether a run can start."""
    needed = list({p.name: p for p in (*_dependencies(), *device.packages)}.values())
    print(f"\n{'package':<16}{'installed':<20}expected")
    for package in (*needed, *device.vllm_packages):
        print(_row(package))
    problems = [problem for package in needed if (problem := package.problem())]
    if device.count() == 0:
        problems.append(f"torch sees no {device.ray_resource}; check the driver and its packages")
    print()
    for problem in problems:
        print(f"problem: {problem}")
    if lacking := first_problem(device.vllm_packages):
        print(f"note: only the embedded sampler can run, as {lacking}")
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
