"""Downloading from the hub that the user chose, and telling which commit that gave."""

import os
import re
from pathlib import Path
from typing import Any, Literal

from agentic_rl.errors import UserError

Hub = Literal["huggingface", "modelscope"]


def commit_of(cached: Path) -> str | None:
    """The commit of a model or data set in Hugging Face's cache, whose folder is named after it."""
    return cached.name if re.fullmatch(r"[0-9a-f]{40}", cached.name) else None


def from_modelscope(name: str, kind: Literal["model", "dataset"], **patterns: Any) -> Path:
    """Downloads a repository's files. ModelScope's own loaders would also run its code."""
    try:
        from modelscope_hub import HubApi
    except ImportError:
        raise UserError("ModelScope needs `pip install modelscope-hub`") from None
    # Otherwise it asks a cloud's metadata server where it runs.
    os.environ.setdefault("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    return Path(HubApi().download_repo(name, kind, **patterns))
