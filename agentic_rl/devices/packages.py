"""The packages that a kind of device needs beyond our own dependencies."""

from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from packaging.specifiers import SpecifierSet


@dataclass(frozen=True)
class Package:
    name: str
    expected: str  # the version that the code was written against
    accepted: str  # as pip spells a range
    remedy: str

    def problem(self) -> str | None:
        installed = installed_version(self.name)
        if installed and SpecifierSet(self.accepted).contains(installed, prereleases=True):
            return None
        found = f"{installed} is installed" if installed else "it is absent"
        return f"{self.name}{self.accepted} is needed, and {found}; {self.remedy}"


def vllm_package(remedy: str) -> Package:
    """Exactly this one: the worker extension and the CPU platform use its internals."""
    return Package("vllm", "0.23.0", "==0.23.0", remedy)


def installed_version(name: str) -> str | None:
    try:
        return version(name)
    except PackageNotFoundError:
        return None


def first_problem(packages: Iterable[Package]) -> str | None:
    return next(filter(None, (package.problem() for package in packages)), None)
