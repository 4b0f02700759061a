"""A cache on disk for results that cost money, such as an API's replies."""

import hashlib
import json
import sqlite3
import threading
from contextlib import closing
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError

CACHE_FILE = "memo.db"
FORMAT_VERSION = 1
_BUSY_S = 60.0  # another process may be writing
_SCHEMA = "CREATE TABLE IF NOT EXISTS memo (key TEXT PRIMARY KEY, value TEXT NOT NULL)"


def fingerprint(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


class ResponseCache:
    """JSON values, each under a key that holds all it depends on. Any thread may use it."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        if (version := self._execute("PRAGMA user_version")[0]) > FORMAT_VERSION:
            raise UserError(f"{file} has format {version}; upgrade agentic_rl to use it")
        self._execute(_SCHEMA)
        self._execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def get(self, key: Any) -> Any:
        """The stored value, or None for a key that was never put."""
        row = self._execute("SELECT value FROM memo WHERE key = ?", fingerprint(key))
        return json.loads(row[0]) if row else None

    def put(self, key: Any, value: Any) -> None:
        text = json.dumps(value, default=str)
        self._execute("INSERT OR REPLACE INTO memo VALUES (?, ?)", fingerprint(key), text)

    def _execute(self, statement: str, *values: str) -> Any:
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with self._lock, closing(sqlite3.connect(self._file, _BUSY_S)) as database, database:
                return database.execute(statement, values).fetchone()
        except (sqlite3.Error, OSError) as error:
            raise UserError(f"cannot use {self._file}: {error}") from error
