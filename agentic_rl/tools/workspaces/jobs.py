"""What a workspace is asked and what it answers. Every call on it is one job: a process to run."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from agentic_rl.tools.sandbox import SandboxError

MOST_BYTES = 2**24  # that one job sends back
GRACE_S = 60.0  # beyond a job's own time, before its workspace counts as dead


@dataclass(frozen=True)
class Job:
    kind: Literal["files", "shell", "program"]
    words: Sequence[str]
    time_s: float | None
    stdin: bytes = b""
    cwd: str = "/"
    env: Mapping[str, str] = field(default_factory=dict)
    # How many of each stream's first bytes and of its last bytes to keep.
    output_bytes: tuple[int, int] = (MOST_BYTES, 0)
    error_bytes: tuple[int, int] = (0, 2000)

    def encoded(self) -> str:
        return json.dumps(vars(self) | {"stdin": b64encode(self.stdin).decode()}) + "\n"


class Stream(NamedTuple):
    kept: bytes
    is_cut: bool

    @property
    def text(self) -> str:
        return self.kept.decode(errors="replace")


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if it ran out of time, or did not start
    output: Stream
    errors: Stream
    start_error: str
    ended_background: bool  # what the job left running took too many of the processes

    @classmethod
    def decoded(cls, answer: str | bytes) -> "Outcome":
        try:
            facts = json.loads(answer)
            streams = {n: Stream(b64decode(facts[n][0]), facts[n][1]) for n in ("output", "errors")}
            return cls(**facts | streams)
        except (ValueError, LookupError, TypeError):
            raise SandboxError(f"the workspace gave no answer, but {answer[-500:]!r}") from None
