"""The kinds of value that a config's keys take."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import split_agent_path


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
    """Not a ValueError, whose message would show the value, which is probably a key."""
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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
