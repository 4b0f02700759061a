"""Loading a model folder's tokenizer, so that it gives the ids that the model was trained on."""

from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from agentic_rl.core.chat_template import TurnEnds, find_turn_ends
from agentic_rl.errors import UserError
from agentic_rl.runtime.files import read_object

# Tokenizers split digits, blanks, case, scripts and combining marks each in their own way.
_PROBE = "It's 123456, or  so 89.5%!\n\n\tdef camelCase():\r\n    x = '你好。' I'LL e\u0301 नमस्ते 🙂"


def read_tokenizer(folder: Path, chat_template: str | None = None) -> Any:
    """Returns the folder's tokenizer. The text of `chat_template` replaces all of its templates.

    It is transformers' choice, unless the class that the folder names contradicts tokenizer.json.
    transformers 5 takes only the vocabulary from that file, and the rules for splitting text from
    the class. DeepSeek's folders name Llama's class, which then drops every space.
    """
    try:
        loader = PreTrainedTokenizerFast if _is_mistrals(folder) else AutoTokenizer
        tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        if _is_named_class(tokenizer, folder) and _contradicts_file(tokenizer, folder):
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    except Exception as error:  # the tokenizers library raises nothing more specific
        raise UserError(f"the tokenizer in {folder} cannot be read: {error}") from error
    files = ["tokenizer.json", "tekken.json", *tokenizer.vocab_files_names.values()]
    if not any((folder / name).exists() for name in files):  # transformers makes an empty one
        raise UserError(f"{folder} has no tokenizer.json, nor any other file of a vocabulary")
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    return tokenizer


def named_class(folder: Path) -> str:
    name = read_object(folder / "tokenizer_config.json").get("tokenizer_class") or ""
    return str(name).removesuffix("Fast")


def _is_mistrals(folder: Path) -> bool:
    """For these, transformers may choose mistral-common's tokenizer, which has no chat template."""
    usual = TOKENIZER_MAPPING_NAMES.get(read_object(folder / "config.json").get("model_type", ""))
    return usual == "MistralCommonBackend" and (folder / "tokenizer.json").exists()


def _is_named_class(tokenizer: Any, folder: Path) -> bool:
    """Where transformers overrules the folder's class, it mends a fault that it knows."""
    is_generic = type(tokenizer) is PreTrainedTokenizerFast
    return not is_generic and named_class(folder) in ("", type(tokenizer).__name__)


def _contradicts_file(tokenizer: Any, folder: Path) -> bool:
    if not (file := folder / "tokenizer.json").exists():
        return False
    stored = Tokenizer.from_file(str(file))
    stored.no_padding()
    stored.no_truncation()
    ids = stored.encode(_PROBE, add_special_tokens=False).ids
    return bool(ids != tokenizer.encode(_PROBE, add_special_tokens=False))


def read_turn_ends(
    folder: Path, tokenizer: Any, template_kwargs: dict[str, Any] | None = None
) -> TurnEnds:
    if tokenizer.eos_token_id is None:
        raise UserError(f"the tokenizer in {folder} has no end-of-sequence token")
    return find_turn_ends(tokenizer, listed_ends(folder), template_kwargs)


def listed_ends(folder: Path) -> list[int]:
    """The ids at which the folder says to stop. Chat models often list several."""
    config = read_object(folder / "config.json")
    places = (
        ("generation_config.json", read_object(folder / "generation_config.json")),
        ("config.json", config),
        ("config.json", config.get("text_config") or {}),
    )
    for name, keys in places:
        if (listed := keys.get("eos_token_id")) is not None:
            ids = listed if isinstance(listed, list) else [listed]
            if not all(type(id) is int and id >= 0 for id in ids):
                raise UserError(f"{folder / name}: eos_token_id must be token ids, not {listed!r}")
            return ids
    return []
