"""From a model's path or hub name to a local folder."""

from pathlib import Path

from huggingface_hub import snapshot_download

from agentic_rl.core.errors import UserError
from agentic_rl.core.hub import Hub, from_modelscope
from agentic_rl.weights.hf_folder import MODEL_FILES

_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


def model_folder(path: str, hub: Hub = "huggingface", *, with_weights: bool = True) -> Path:
    """A folder is itself. A hub name is downloaded once, by the driver alone."""
    if Path(path).is_absolute():
        if not Path(path, "config.json").is_file():
            raise UserError(f"{path} is not a model folder: it has no config.json")
        return Path(path)
    wanted = [*MODEL_FILES, *(_WEIGHTS if with_weights else ())]
    try:
        if hub == "modelscope":
            return from_modelscope(path, "model", allow_patterns=wanted, ignore_patterns=["*/*"])
        return Path(snapshot_download(path, allow_patterns=wanted, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client has no common base for its errors
        first_line = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{path} is not a folder, and the hub did not provide it "
            f"({type(error).__name__}: {first_line})"
        ) from error
