"""What of the agent's folder is sent to a joined cluster, whose other users can read it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ray._private.runtime_env.packaging import _dir_travel, _get_excludes

from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import secrets_in

# As in a .gitignore. Hidden files include .env, .netrc and .ssh; ".*" would match the folder too.
_KEYS = [".?*", "*.env", "*.key", "*.p12", "*.pfx", "*.jks", "*.keytab", "client_secret*.json"]
_KEYS += [
    f"{stem}.{end}" for stem in ("secrets", "credentials") for end in ("json", "toml", "y*ml")
]
_LOGS = ["/*.log", "/*.out", "/runs", "/wandb", "/mlruns", "/swanlog"]
_WEIGHTS = ["*.safetensors", "*.pt", "*.distcp"]
# For a run whose directory is the agent's folder itself.
_RECORDS = ["config.yaml", "metrics.jsonl", "report.html", "*.db*", "episodes", "eval"]
_RECORDS += ["advantages", "checkpoints", "export", "trackers", "traces"]
_PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY")
_LARGEST_SEARCHED_BYTES = 2**20


def excludes(folder: Path, run_dir: Path, sent_anyway: Sequence[str] = ()) -> list[str]:
    """Patterns for Ray's `excludes`. Ray also leaves out what .gitignore and .rayignore name."""
    patterns = [*_KEYS, *_LOGS, *_WEIGHTS]
    if folder == run_dir or _is_a_run(folder):
        patterns += [f"/{name}" for name in _RECORDS]
    exceptions = [f"!{own}" for pattern in sent_anyway for own in (pattern, _inside(pattern))]
    is_named = _get_excludes(folder, patterns + exceptions)
    found, sessions = list[str](), list[str]()

    def is_left_out(path: Path) -> bool:
        if path == folder:
            return False
        if _is_rays_session(path):
            sessions.append(_exactly(path.relative_to(folder)))
            return True
        if is_named(path):
            return True
        if is_private := path == run_dir or _is_private(path):
            found.append(_exactly(path.relative_to(folder)))
        return is_private

    # Ray's own walk, which enters no ignored folder, however many files that has.
    _dir_travel(folder, [is_left_out], lambda _: None, include_gitignore=True, logger=logger)
    return patterns + found + exceptions + sessions


def _exactly(path: Path) -> str:
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", str(path))


def _is_rays_session(path: Path) -> bool:
    """Ray writes the archive there, and would add it to itself until the disk is full."""
    return path.name.startswith("session_") and os.access(path / "sockets", os.F_OK)


def _inside(pattern: str) -> str:
    """A pattern for what is in the folders that this one names, which its negation leaves out."""
    folder = pattern.rstrip("/")
    return f"{folder}/**" if "/" in folder else f"**/{folder}/**"


def _is_private(path: Path) -> bool:
    """Whatever it is called: a run, a Python environment, or a file with a key that is not code."""
    try:
        if path.is_dir():
            return _is_a_run(path) or (path / "pyvenv.cfg").exists()
        if path.suffix == ".py" or not path.is_file():
            return False
        if path.stat().st_size > _LARGEST_SEARCHED_BYTES:
            return False
        text = path.read_text("utf-8", "replace")
    except PermissionError:
        return True
    if has_key := bool(_PRIVATE_KEY.search(text) or secrets_in(text)):
        logger.warning(f"{path} holds a key, so it is not sent; see cluster.send_files")
    return has_key


def _is_a_run(folder: Path) -> bool:
    config = folder / "config.yaml"
    return config.is_file() and b"run_format:" in config.read_bytes()
