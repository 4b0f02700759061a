#!/usr/bin/env python3
"""Rewrites the table of chat templates in docs/models.md, by running the conformance test."""

import re
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.templates import conformance_table

if __name__ == "__main__":
    page = Path(__file__).parents[1] / "docs/models.md"
    table = re.compile(r"^\| Templates \|.*\n(?:\|.*\n)+", re.MULTILINE)
    text = table.sub(lambda _: conformance_table(), page.read_text(encoding="utf-8"))
    page.write_text(text, encoding="utf-8")
