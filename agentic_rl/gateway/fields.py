"""The objects of a request. No field is passed over unless it is known to change nothing."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    Discriminator,
    ValidationInfo,
    model_validator,
)

Json = dict[str, Any]
Stops = Annotated[
    tuple[str, ...], BeforeValidator(lambda s: [s] if isinstance(s, str) else s or ())
]


class Fields(BaseModel):
    """A declared field is honoured. A class's `INERT` and `REFUSED` add to those of its bases.

    The context of a validation is `gateway.ignore_fields`.
    """

    INERT: ClassVar[str] = ""  # names, between blanks
    REFUSED: ClassVar[Mapping[str, Any]] = {}  # each with the one value that asks for nothing
    IS_OPEN: ClassVar[bool] = False  # whether other keys are kept, for a later check

    @model_validator(mode="before")
    @classmethod
    def _checked(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        if info.context:
            given = {name: value for name, value in given.items() if name not in info.context}
        accepted, refused, types = _names(cls)
        is_other_type = types and given.get("type") not in (None, *types)  # which is the error
        for name in () if cls.IS_OPEN or is_other_type else sorted(given.keys() - accepted):
            if given[name] in (None, [], {}, refused.get(name)):
                continue
            if name in refused:
                raise ValueError(f"{name} is not supported")
            raise ValueError(
                f"the field {name!r:.60} is not known; if it does not change the answer, list it "
                "in gateway.ignore_fields"
            )
        return given


@cache
def _names(kind: type[Fields]) -> tuple[set[str], dict[str, Any], tuple[Any, ...]]:
    """The fields that it takes, those that it refuses, and the values of its `type`."""
    bases = [base for base in kind.__mro__ if issubclass(base, Fields)]
    declared = {field.alias or name for name, field in kind.model_fields.items()}
    inert = {name for base in bases for name in base.INERT.split()}
    refused = {name: value for base in bases for name, value in base.REFUSED.items()}
    types = get_args(kind.model_fields["type"].annotation) if "type" in kind.model_fields else ()
    return declared | inert, refused, types


def typed(default: str) -> BeforeValidator:
    """For a union by `type`, in which an object may leave that out."""

    def with_type(given: Any) -> Any:
        is_untyped = isinstance(given, dict) and given.get("type") is None
        return given | {"type": default} if is_untyped else given

    return BeforeValidator(with_type)


BY_TYPE = Discriminator("type")
