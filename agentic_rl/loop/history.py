"""Each model's evaluations, one after another."""

import json
import uuid
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from agentic_rl.core.episode import Group
from agentic_rl.loop.files import writing
from agentic_rl.loop.metrics import episodes_of
from agentic_rl.loop.records import write_episodes

FORMAT_VERSION = 1


def add_to_history(file: Path, record: dict[str, Any], groups: list[Group]) -> None:
    name = f"episodes/{uuid.uuid4().hex[:12]}.jsonl"
    write_episodes(file.parent / name, episodes_of(groups))
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    line = json.dumps({"format": FORMAT_VERSION, "timestamp": now, **record, "episodes_file": name})
    with writing(file), file.open("ab", buffering=0) as history:  # one write, so none interleave
        history.write(line.encode() + b"\n")
