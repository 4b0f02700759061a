"""From a model's path or hub name to a local folder."""

from pathlib import Path

from huggingface_hub import snapshot_download

from agentic_rl.errors import UserError
from agentic_rl.runtime.hub import Hub, from_modelscope

_ADAPTER = "adapter_config.json"
_DESCRIPTION = (
    *("config.json", "generation_config.json", _ADAPTER, "tokenizer*.*", "spiece.model"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
)
_WEIGHTS = ("model*.safetensors", "mtp*.safetensors", "model.safetensors.index.json")
_OTHER_COPIES = ["model*/*", "tokenizer*/*"]  # a hub's `*` also matches a slash


def model_folder(
    path: str, hub: Hub = "huggingface", *, with_weights: bool = True, revision: str | None = None
) -> Path:
    """Returns the model's local folder. A hub name is downloaded once, by the driver alone."""
    folder = Path(path)
    if not folder.is_absolute():
        folder = download(path, hub, with_weights=with_weights, revision=revision)
    if (folder / _ADAPTER).exists():  # transformers would apply it, and vLLM and Megatron would not
        raise UserError(
            f"{path} holds a PEFT adapter ({_ADAPTER}). Merge it into its base model with peft's "
            "merge_and_unload(), and save that and the tokenizer in a new folder"
        )
    if not (folder / "config.json").is_file():
        hint = "; `agentic_rl export` makes one of a checkpoint" * (folder / "policy").exists()
        raise UserError(f"{path} is not a model folder: it has no config.json{hint}")
    return folder


def download(
    path: str, hub: Hub = "huggingface", *, with_weights: bool, revision: str | None = None
) -> Path:
    """Downloads the files that we use from a hub's repository. None of them is code.

    `revision` is a commit on Hugging Face.
    """
    wanted = [*_DESCRIPTION, *(_WEIGHTS if with_weights else ())]
    try:
        if hub == "modelscope":
            return from_modelscope(
                path, "model", allow_patterns=wanted, ignore_patterns=_OTHER_COPIES
            )
        return Path(
            snapshot_download(
                path, revision=revision, allow_patterns=wanted, ignore_patterns=_OTHER_COPIES
            )
        )
    except Exception as error:  # the hub's client has no common base for its errors
        first_line = str(error).strip().partition("\n")[0]
        what = f"its revision {revision}, with which the run began" if revision else "it"
        raise UserError(
            f"{path} is not a folder, and the hub did not provide {what} "
            f"({type(error).__name__}: {first_line})"
        ) from error
