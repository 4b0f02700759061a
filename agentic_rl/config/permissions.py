"""Who may change a run's inputs: AgentSDK's strict rules, and a warning for everyone else."""

import os
import shlex
import stat
from collections.abc import Iterable
from pathlib import Path

from agentic_rl.core.section import Resume, Section
from agentic_rl.errors import UserError

_FOLDER_MODE, _FILE_MODE = 0o750, 0o640
STRICT_UMASK = 0o027


class SecurityConfig(Section):
    marks = (Resume.OPERATIONAL,)

    strict_paths: bool = False


def writable_by_anyone(files: Iterable[Path]) -> list[str]:
    return [
        f"any user of this machine can change {file}; run: chmod o-w {shlex.quote(str(file))}"
        for file in files
        if file.is_file() and file.stat().st_mode & stat.S_IWOTH
    ]


def check_strictly(path: Path, *, with_contents: bool = True) -> None:
    """`path` is absolute, and as the user wrote it."""
    if path != path.resolve():
        raise _refusal(path, "is reached through a link or '..'", f"write {path.resolve()}")
    whole = shlex.quote(str(path))
    for entry in [path, *(sorted(path.rglob("*")) if with_contents else ())]:
        status = entry.lstat()
        mode, wanted = stat.S_IMODE(status.st_mode), _strict_mode(entry)
        if entry.is_symlink():
            raise _refusal(entry, "is a link", f"use a copy: cp -rL {whole} NEW_PATH")
        if (status.st_uid, status.st_gid) != (os.getuid(), os.getgid()):
            owner = f"{os.getuid()}:{os.getgid()}"
            raise _refusal(entry, "has another owner or group", f"run: chown -R {owner} {whole}")
        if mode != wanted:
            command = f"find {whole} -type d -exec chmod 750 {{}} + -o -exec chmod 640 {{}} +"
            raise _refusal(entry, f"has mode {mode:o}, not {wanted:o}", f"run: {command}")


def make_strict(entries: Iterable[Path]) -> None:
    """Some libraries choose their files' modes whatever the umask is."""
    for entry in entries:
        if not entry.is_symlink():
            entry.chmod(_strict_mode(entry))


def _strict_mode(path: Path) -> int:
    return _FOLDER_MODE if path.is_dir() else _FILE_MODE


def _refusal(path: Path, problem: str, remedy: str) -> UserError:
    return UserError(f"{path} {problem}, which security.strict_paths forbids; {remedy}")
