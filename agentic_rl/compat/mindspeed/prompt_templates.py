"""MindSpeed-RL's prompt templates, as far as a single question needs them."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError

# Text in which {{content}} is filled in; ["bos_token"] or ["eos_token"]; or {"token": "<name>"}.
Slot = str | list[str] | dict[str, str]


@dataclass(frozen=True)
class PromptTemplate:
    user: tuple[Slot, ...] = ("{{content}}",)
    system: tuple[Slot, ...] = ("{{content}}",)
    prefix: tuple[Slot, ...] = ()
    default_system: str = ""
    suffix: tuple[Slot, ...] = ()

    def encode(self, question: str, system: str, tokenizer: Any) -> list[int]:
        system = system or self.default_system
        parts = [
            (self.prefix, ""),
            (self.system if system else (), system),
            (self.user, question),
            (self.suffix, ""),
        ]
        return [i for slots, text in parts for slot in slots for i in _ids(slot, text, tokenizer)]


def _ids(slot: Slot, content: str, tokenizer: Any) -> list[int]:
    if isinstance(slot, str):
        text = slot.replace("{{idx}}", "0").replace("{{content}}", content, 1)
        return tokenizer.encode(text, add_special_tokens=False)
    if isinstance(slot, dict):
        return [tokenizer.convert_tokens_to_ids(slot["token"])]
    token = tokenizer.bos_token_id if "bos_token" in slot else tokenizer.eos_token_id
    return [] if token is None else [token]


def _chatml(default_system: str, instruction: str = "") -> PromptTemplate:
    user = f"<|im_start|>user\n{instruction}{{{{content}}}}<|im_end|>\n<|im_start|>assistant\n"
    system = "<|im_start|>system\n{{content}}<|im_end|>\n"
    return PromptTemplate(user=(user,), system=(system,), default_system=default_system)


_NO_THOUGHT = ("<think>\n\n</think>\n\n",)
_ASSISTANT = "You are a helpful assistant."
_BUILT_IN = {
    "empty": PromptTemplate(),
    "qwen": _chatml(_ASSISTANT),
    "qwen3": replace(_chatml(""), suffix=_NO_THOUGHT),
    "qwen_math_r1": _chatml(
        "Work through the problem in steps, and write the result in \\boxed{}."
    ),
    "qwen_r1": _chatml(
        _ASSISTANT,
        "Work the problem out between <think> and </think>. Then reply between <answer> and "
        "</answer>, with the result in \\boxed{}.\n",
    ),
}


def prompt_template(name: str, file: Path | None) -> PromptTemplate:
    if name.startswith("llama2"):
        raise UserError(f"prompt_type: {name} nests its system text, which is not supported")
    templates = _read_templates(file) if file else _BUILT_IN
    if name not in templates:
        source = f"{file} has" if file else "without a prompt_type_path, the choices are"
        raise UserError(f"prompt_type: {name} is unknown; {source} {', '.join(templates)}")
    return templates[name]


def _read_templates(file: Path) -> dict[str, PromptTemplate]:
    try:
        return {entry["name"]: _from_entry(entry) for entry in json.loads(file.read_bytes())}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{file} is not a JSON list of templates ({error!r})") from error


def _from_entry(entry: dict[str, Any]) -> PromptTemplate:
    parts = ("user", "system", "prefix")
    slots: Any = {
        p: tuple(entry[f"format_{p}"]["slots"]) for p in parts if entry.get(f"format_{p}")
    }
    if entry.get("template_class") == "ReasoningTemplate":
        slots["suffix"] = _NO_THOUGHT
    return PromptTemplate(**slots, default_system="".join(entry.get("default_system") or ""))
