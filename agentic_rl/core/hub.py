"""Downloading from the hub that the user chose."""

import os
from pathlib import Path
from typing import Any, Literal

from agentic_rl.core.errors import UserError

Hub = Literal["huggingface", "modelscope"]


def from_modelscope(name: str, kind: Literal["model", "dataset"], **patterns: Any) -> Path:
    """Only its files: ModelScope's own loaders would run a repository's code."""
    try:
        from modelscope_hub import HubApi
    except ImportError:
        raise UserError("ModelScope needs `pip install modelscope-hub`") from None
    # Otherwise it asks a cloud's metadata server where it runs.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    return Path(HubApi().download_repo(name, kind, **patterns))
