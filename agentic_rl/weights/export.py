"""The trained model as a folder: all of the one that it started from, with new weights."""

import shutil
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedTokenizerFast

from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.models.architecture import read_config
from agentic_rl.runtime.files import read_object, write_object
from agentic_rl.weights.hf_folder import WeightFiles, copy_model_files
from agentic_rl.weights.places import find_places
from agentic_rl.weights.tokenizer import listed_ends, named_class, read_tokenizer, read_turn_ends
from agentic_rl.weights.transports import NamedTensors

_NAMED_TEMPLATES = "additional_chat_templates"


def with_rest_of(source: Path, trained: NamedTensors) -> NamedTensors:
    """The trained tensors under each name that the source has for them, and then its other ones.

    Those are what transformers does not load, such as a head for multi-token prediction.
    """
    files = WeightFiles(source)
    places = find_places(files)
    copies = places.copies(files)
    for name, tensor in (pair for pair in trained if pair[0] not in places.fixed):
        place = places.of(name)
        stored = copies.get(place.targets[0]) if place.targets and not place.is_converted else None
        yield from ((copy, tensor) for copy in stored or [name])
    yield from ((name, files[name]) for name in files if not places.of(name).targets)


def write_policy_files(
    source: Path, folder: Path, dtype: torch.dtype, template: TemplateChoice
) -> None:
    """Copies the source's files, changed only where they would prompt or stop unlike the policy."""
    copy_model_files(source, folder, dtype)
    tokenizer = read_tokenizer(source, template.text)
    _list_ends(folder, read_turn_ends(source, tokenizer, template.kwargs).ids)
    own = tokenizer.chat_template or {}
    used = own if isinstance(own, dict) else {"default": own}
    templates = {name: _with_defaults(text, template.kwargs) for name, text in used.items()}
    if template.text or templates != used:
        _replace_templates(folder, templates)
    is_generic = type(tokenizer) is PreTrainedTokenizerFast
    if is_generic and named_class(source) not in ("PreTrainedTokenizer", "TokenizersBackend"):
        # transformers 4 and 5 both know this name, and then follow tokenizer.json.
        _update(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")


def _list_ends(folder: Path, ends: frozenset[int]) -> None:
    """Adds `ends` to the generation config, at whose ids transformers, vLLM and SGLang stop."""
    file, listed = folder / "generation_config.json", listed_ends(folder)
    if ends == set(listed) and (not file.exists() or read_object(file).get("eos_token_id")):
        return
    if not file.exists():  # it hides the model config's settings, so it must hold them
        write_object(file, GenerationConfig.from_model_config(read_config(folder)).to_diff_dict())
    # With `_from_model_config`, transformers 4 may make the file's settings anew from config.json.
    _update(file, eos_token_id=[*listed, *sorted(ends - set(listed))], _from_model_config=None)


def _with_defaults(text: str, kwargs: dict[str, Any]) -> str:
    """A template that renders as with these options, unless its caller gives others."""
    used = {name: value for name, value in kwargs.items() if name.isidentifier() and name in text}
    line = "{{% if {0} is not defined %}}{{% set {0} = {1!r} %}}{{% endif %}}\n"
    return "".join(line.format(name, value) for name, value in used.items()) + text


def _replace_templates(folder: Path, templates: dict[str, str]) -> None:
    """Writes the chat templates, and clears the other places that some programs would prefer."""
    (folder / "chat_template.json").unlink(missing_ok=True)
    if (folder / _NAMED_TEMPLATES).exists():
        shutil.rmtree(folder / _NAMED_TEMPLATES)
    for file in (folder / "tokenizer_config.json", folder / "processor_config.json"):
        if "chat_template" in read_object(file):
            _update(file, chat_template=None)
    for name, text in templates.items():
        stem = "chat_template" if name == "default" else f"{_NAMED_TEMPLATES}/{Path(name).name}"
        (file := folder / f"{stem}.jinja").parent.mkdir(exist_ok=True)
        file.write_text(text, "utf-8")


def _update(file: Path, **changes: Any) -> None:
    """Changes keys of a JSON file. None removes a key."""
    keys = read_object(file) | changes
    write_object(file, {k: v for k, v in keys.items() if v is not None or k not in changes})
