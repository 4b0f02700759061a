"""The config's `library` section."""

from pathlib import Path
from typing import Annotated, Literal

from agentic_rl.core.section import FOR_METHOD, Count, Names, Resume, Section, Size


class LibraryConfig(Section):
    marks = (FOR_METHOD,)

    start: Annotated[Path | None, Names.FILE, Resume.FIXED] = None
    domain: Literal["general", "maths", "web"] = "general"
    graded: bool = True
    max_words: Size = 32
    max_edits: Size = 1
    max_new_tokens: Size = 32768
    retries: Count = 3
