"""The `preprocess` command: from a task file to MindSpeed-RL's tokenized data set."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError

from agentic_rl.compat.mindspeed.prompt_templates import PromptTemplate, prompt_template
from agentic_rl.compat.mindspeed.tokenized import column_files, index_and_data, index_file
from agentic_rl.config.compose import compose
from agentic_rl.config.paths import existing
from agentic_rl.core.episode import Task
from agentic_rl.core.section import Section, Size
from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.runtime.files import replacing
from agentic_rl.runtime.log import logger
from agentic_rl.weights.hub import download
from agentic_rl.weights.tokenizer import read_tokenizer

# These cannot change the result, so leaving them out needs no warning.
_ONLY_FOR_SPEED = {"workers", "log_interval", "cache_dir", "overwrite_cache", "streaming"}
Row = dict[str, list[int]]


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


def load_preprocess_config(file: Path, overrides: list[str]) -> PreprocessConfig:
    keys = compose(Path(existing(str(file), Path.cwd())), overrides)
    if unused := sorted(keys.keys() - PreprocessConfig.model_fields.keys() - _ONLY_FOR_SPEED):
        logger.warning(f"{file}: these keys have no effect here: {', '.join(unused)}")
    try:
        return PreprocessConfig.model_validate(keys)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise UserError(f"{file}: {'; '.join(problems)}") from None


def preprocess(config: PreprocessConfig) -> None:
    template = prompt_template(config.prompt_type, config.prompt_type_path)
    tasks, tokenizer = read_tasks(config.input), _tokenizer(config.tokenizer_name_or_path)
    _check_columns(tasks, config)
    rows = []
    for number, task in enumerate(tasks, start=1):
        try:
            rows.append(_tokenize(task, config, template, tokenizer))
        except ValueError as error:
            raise UserError(f"{config.input}, row {number}: {error}") from None
    limit = config.seq_length
    kept = [row for row in rows if not limit or max(map(len, row.values())) < limit]
    if not kept:
        raise UserError(f"every row of {config.input} reaches seq_length, which is {limit}")
    _write(kept, config.output_prefix)
    too_long = f"; {len(rows) - len(kept)} reached seq_length" if len(kept) < len(rows) else ""
    print(f"Wrote {len(kept)} tasks to {config.output_prefix}_packed_*{too_long}")


def _check_columns(tasks: Sequence[Task], config: PreprocessConfig) -> None:
    present = {column for task in tasks for column in task}
    keys = config.map_keys
    for column in filter(None, [keys.prompt, keys.query, keys.system, *_sources(config).values()]):
        if column not in present:
            raise UserError(
                f"{config.input} has no column {column!r}, only {', '.join(sorted(present))}; "
                "see map_keys"
            )


def _sources(config: PreprocessConfig) -> dict[str, str | None]:
    """The input's column for each additional one."""
    response = config.map_keys.response
    return {name: response if name == "labels" else name for name in config.dataset_additional_keys}


def _tokenizer(name: str) -> Any:
    try:
        is_local = Path(name).is_dir()
        return read_tokenizer(Path(name) if is_local else download(name, with_weights=False))
    except UserError as error:
        raise UserError(f"tokenizer_name_or_path: {error}") from error


def _tokenize(
    task: Task, config: PreprocessConfig, template: PromptTemplate, tokenizer: Any
) -> Row:
    keys = config.map_keys
    question = "\n".join(filter(None, [_text(task, keys.prompt), _text(task, keys.query)]))
    prompt = template.encode(question, _text(task, keys.system) or "", tokenizer)
    row = {"input_ids": prompt, "attention_mask": [1] * len(prompt)}
    for name, column in _sources(config).items():
        if (text := _text(task, column)) is None:
            raise ValueError(f"{column or 'map_keys.response'} has no value")
        row[name] = tokenizer.encode(text, add_special_tokens=False)
    return row


def _text(task: Task, column: str | None) -> str | None:
    value = task.get(column) if column else None
    if isinstance(value, list) and len(value) == 1:
        [value] = value
    if isinstance(value, list | dict):
        raise ValueError(f"{column} should be text or a number, not {value!r:.60}")
    return None if value is None else str(value)


def _write(rows: list[Row], prefix: Path) -> None:
    contents = {}
    for column in rows[0]:
        file = index_file(prefix, column)
        contents[file], contents[file.with_suffix(".bin")] = index_and_data(
            [r[column] for r in rows]
        )
    if other := set(column_files(prefix)) - contents.keys():
        raise UserError(f"{min(other)} would be read as part of the new data set; move it away")
    try:
        with ExitStack() as all_or_none:
            for file, content in contents.items():
                all_or_none.enter_context(replacing(file)).write_bytes(content)
    except OSError as error:
        raise UserError(
            f"output_prefix: cannot write {error.filename}: {error.strerror}"
        ) from error
