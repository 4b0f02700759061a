"""The config of `agentic_rl preprocess`, which is MindSpeed-RL's own."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from agentic_rl.config.compose import compose
from agentic_rl.config.paths import existing
from agentic_rl.config.values import Section, Size
from agentic_rl.core.errors import UserError

# These cannot change the result, so leaving them out needs no warning.
_ONLY_FOR_SPEED = {"workers", "log_interval", "cache_dir", "overwrite_cache", "streaming"}


class ColumnNames(Section):
    prompt: str | None = "instruction"
    query: str | None = "input"
    response: str | None = "output"
    system: str | None = None
    history: Literal["", None] = None


class PreprocessConfig(BaseModel):
    input: Path
    output_prefix: Path
    tokenizer_name_or_path: str
    tokenizer_type: Literal["HuggingFaceTokenizer"] = "HuggingFaceTokenizer"
    handler_name: Literal["R1AlpacaStyleInstructionHandler"] = "R1AlpacaStyleInstructionHandler"
    prompt_type: str = "empty"
    prompt_type_path: Path | None = None
    map_keys: ColumnNames = ColumnNames()
    dataset_additional_keys: list[Annotated[str, Field(pattern=r"^[^/]+$")]] = []
    seq_length: Size | None = None


def load_preprocess_config(
    file: Path, overrides: list[str], warn: Callable[[str], None]
) -> PreprocessConfig:
    keys = compose(Path(existing(str(file), Path.cwd())), overrides)
    if unused := sorted(keys.keys() - PreprocessConfig.model_fields.keys() - _ONLY_FOR_SPEED):
        warn(f"{file}: these keys have no effect here: {', '.join(unused)}")
    try:
        return PreprocessConfig.model_validate(keys)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise UserError(f"{file}: {'; '.join(problems)}") from None
