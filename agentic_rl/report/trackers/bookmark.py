"""What a tracker already has, so that a resumed run can continue it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

FORMAT_VERSION = 1
Row = dict[str, float]  # a step's metrics, with `step`


@dataclass(frozen=True)
class Bookmark:
    run_id: str | None = None
    last_row: Row | None = None
    missed: tuple[float, ...] = ()  # steps that it failed to take

    @classmethod
    def read(cls, file: Path) -> "Bookmark":
        if not file.exists():
            return cls()
        try:
            saved = json.loads(file.read_bytes())
            if saved["format"] != FORMAT_VERSION:
                raise ValueError(f"it has format {saved['format']}")
            return cls(saved["run_id"], saved["last_row"], tuple(saved.get("missed", ())))
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"cannot read {file} ({error}); delete it to start anew") from error

    def write(self, file: Path) -> None:
        scratch = file.with_suffix(".partial")
        scratch.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(self)}))
        scratch.replace(file)

    def lacks(self, row: Row) -> bool:
        """The last row grows when a resumed run makes up for its evaluation."""
        last = self.last_row
        if not last or row["step"] > last["step"] or row["step"] in self.missed:
            return True
        return row["step"] == last["step"] and row.keys() != last.keys()
