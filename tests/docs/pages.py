"""The manual's pages, as a Markdown parser sees them."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from markdown_it import MarkdownIt

from tests.support.jobs import REPOSITORY

CHINESE = REPOSITORY / "docs/zh-CN"
_NAMES_A_FILE = re.compile(r"`([\w./-]+\.(?:py|yaml|jsonl|csv))`[:\uff1a]$")


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    file: str | None  # that the reader is told to save it as


@dataclass(frozen=True)
class Page:
    path: Path

    def __str__(self):
        is_translation = self.path.parent == CHINESE
        return f"{CHINESE.name}/{self.path.name}" if is_translation else self.path.name

    @cached_property
    def text(self):
        return self.path.read_text(encoding="utf-8")

    @cached_property
    def _tokens(self):
        return MarkdownIt("commonmark").enable("table").parse(self.text)

    @property
    def blocks(self):
        """An indented block has no language, and so cannot pass unnoticed either."""
        found, before = [], ""
        for token in self._tokens:
            if token.type in ("fence", "code_block"):
                file = _NAMES_A_FILE.search(before)
                found.append(Block(token.info, token.content, token.map[0] + 1, file and file[1]))
                before = ""
            elif token.type == "inline":
                before = token.content
        return found

    @property
    def links(self):
        return [
            unquote(token.attrs.get("href") or token.attrs["src"])
            for token in self._inline("link_open", "image")
        ]

    @property
    def code_spans(self):
        return [token.content for token in self._inline("code_inline")]

    @property
    def anchors(self):
        """As GitHub makes them, in the order of the headings."""
        pairs = zip(self._tokens, self._tokens[1:], strict=False)
        titles = (title.content for opening, title in pairs if opening.type == "heading_open")
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    def _inline(self, *types):
        return [c for token in self._tokens for c in token.children or () if c.type in types]


README, README_ZH = Page(REPOSITORY / "README.md"), Page(REPOSITORY / "README.zh-CN.md")
DOCS = [Page(path) for path in sorted(REPOSITORY.glob("docs/**/*.md"))]
PAGES = [README, README_ZH, Page(REPOSITORY / "CHANGELOG.md"), *DOCS]
# The English page of each translation.
ORIGINALS = {README_ZH: README} | {
    page: Page(CHINESE.parent / page.path.name) for page in DOCS if page.path.parent == CHINESE
}


def command_lines(block):
    return [line for line in block.text.replace("\\\n", " ").splitlines() if line.strip()]


def without_comment(line):
    return re.sub(r"(^|\s+)# .*", "", line)
