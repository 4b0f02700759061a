"""The base of a config's sections, the kinds of value that keys take, and the marks on keys.

A mark, in a key's annotation, tells the loader and a resume all that they must know of that key.
"""

import pkgutil
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
)

from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_class, split_agent_path


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_several(value: Any) -> Any:
    """`a,b` is a list too, and needs no quotes in a shell."""
    if isinstance(value, str):
        return [word.strip() for word in value.split(",")]
    return () if value is None else value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding, such as gbk or cp1252") from None
    return name


def _variable_name(name: str) -> str:
    """Checks the name of an environment variable.

    Not a ValueError, whose message would show the value, which is probably a key.
    """
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or (len(name) > 32 and not name.isupper()):
        raise UserError(
            "api_key_env and send_variables take the name of a variable that holds the key, "
            "not the key"
        )
    return name


def _import_path(path: str) -> str:
    if not split_agent_path(path)[1]:
        raise ValueError("your own, as file.py:name or module:name")
    return path


NotAFlag = BeforeValidator(_not_a_flag)
OneOrSeveral = BeforeValidator(_as_several)
Label = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)]
Count = Annotated[int, Field(ge=0), NotAFlag]
Size = Annotated[int, Field(ge=1), NotAFlag]
Amount = Annotated[float, Field(ge=0), NotAFlag]
Positive = Annotated[float, Field(gt=0), NotAFlag]
Fraction = Annotated[float, Field(ge=0, le=1), NotAFlag]
BelowOne = Annotated[float, Field(ge=0, lt=1), NotAFlag]
Auto = Literal["auto"]
Encoding = Annotated[str, AfterValidator(_known_encoding)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
ImportPath = Annotated[str, AfterValidator(_import_path)]


class Names(Enum):
    """Marks a key that names files. They are relative to the file that sets the key."""

    MODEL = auto()  # a folder or a hub name
    TASKS = auto()
    AGENT = auto()
    FILE = auto()
    OUTPUT = auto()
    PROGRAM = auto()  # a link is not followed
    CODE = auto()  # one or several of file.py:name, among names that are left as they are
    MODELS = auto()  # a mapping to models
    STAGES = auto()
    ROLE_MODELS = auto()


class Resume(Enum):
    """Marks what it means if a run resumes with another value for the key."""

    FIXED = auto()  # the checkpoint would be another run's, so it is refused
    RESCORES = auto()  # the same weights would get other scores
    RESCORES_TRAINING = auto()
    RESCORES_HELD_OUT = auto()
    OPERATIONAL = auto()  # it learns the same, so an old run takes a new default too


class UnusedIf:
    """Marks a key that has no effect while an attribute of the config has one of these values.

    With no values, that is while the attribute is true.
    """

    def __init__(self, attribute: str, *values: object, because: str = "") -> None:
        """In `because`, `{c}` is the config."""
        self.attribute, self.values, self.because = attribute, values, because


@dataclass(frozen=True)
class OnlyFor:
    """Marks a key that works only if the component that another key names `uses` it."""

    chooser: str
    is_refused: bool = False  # otherwise; if not, it draws a warning


# The marks that keys of several sections have.
IF_REMOTE = UnusedIf("rollout.is_remote", because="the model is remote")
IF_LOCAL = UnusedIf("rollout.is_remote", False, because="the model is not remote")
IF_PLUGIN = UnusedIf("agent_is_plugin", because="the agent is a plugin")
IF_APART = UnusedIf("cluster.placement", "disaggregated")
IF_NO_EVAL = UnusedIf("data.eval", None)
IF_NO_TASKS = UnusedIf("draws_tasks", False, because="no task is sampled for training")
FOR_METHOD = OnlyFor("algorithm.name")
NEEDS_TRAINER = OnlyFor("trainer.backend", is_refused=True)
NEEDS_SAMPLER = OnlyFor("rollout.backend", is_refused=True)


class Component:
    """A method or a back end. In its lists of keys, a section's name stands for all its keys."""

    used_keys: ClassVar[tuple[str, ...]] = ()  # among those that are marked `OnlyFor`
    ignored_keys: ClassVar[tuple[str, ...]] = ()  # among the others
    distributions: ClassVar[tuple[str, ...]] = ()  # whose versions a run records

    @classmethod
    def uses(cls, key: str) -> bool:
        return not {key, key.partition(".")[0]}.isdisjoint(cls.used_keys)


@dataclass(frozen=True)
class Registry:
    """The components that one key chooses among. A class is imported only when it is asked for."""

    key: str
    built_in: dict[str, str]  # by name: module:Class, within this package
    public_base: str = ""  # from which a user's class derives, if the key takes one

    def annotation(self, *more_names: str) -> GetPydanticSchema:
        """Returns the annotation of the key itself, which then takes these names."""
        names: Any = Literal[(*more_names, *self.built_in)]
        return GetPydanticSchema(
            lambda _, handler: handler(names | ImportPath if self.public_base else names)
        )

    def __contains__(self, name: str) -> bool:
        return name in self.built_in or bool(self.public_base and split_agent_path(name)[1])

    def __getitem__(self, name: str) -> Any:
        if name in self.built_in:
            return pkgutil.resolve_name(f"agentic_rl.{self.built_in[name]}")
        return load_class(name, self.key, pkgutil.resolve_name(f"agentic_rl:{self.public_base}"))

    def names_of(self, is_wanted: Callable[[Any], object]) -> str:
        """Returns the built-in names whose classes pass the test, for a message."""
        return " or ".join(name for name in self.built_in if is_wanted(self[name]))


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    marks: ClassVar[tuple[object, ...]] = ()  # of all its keys

    def conflicts(self) -> Iterator[str]:
        """Yields a message for each set of its keys that are valid alone, and not together."""
        yield from ()
