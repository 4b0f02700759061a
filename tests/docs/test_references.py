"""What the pages point to exists: other pages, source files, config keys and messages."""

import ast
import re
from functools import cache

import pytest

from agentic_rl.config.schema import Config, defaults
from agentic_rl.embodied.config import marks_by_key
from tests.docs.pages import DOCS, PAGES, README, Page
from tests.support.jobs import REPOSITORY

PACKAGE = REPOSITORY / "agentic_rl"
TOPS = {"script", "configs", "examples", "tests", "docs", "agentic_rl", ".ci"}
PARTS = {file.parent.name for file in PACKAGE.glob("*/__init__.py")}
FILE_TYPES = ("py", "yaml", "json", "jsonl", "db", "html", "md")
each_page = pytest.mark.parametrize("page", PAGES, ids=str)


@each_page
def test_links_and_anchors_resolve(page):
    def resolves(link):
        name, _, anchor = link.partition("#")
        target = page.path.parent / name if name else page.path
        return target.exists() and (not anchor or anchor in Page(target).anchors)

    assert [link for link in page.links if "://" not in link and not resolves(link)] == []


def test_the_readme_links_an_index_of_every_page():
    index = Page(REPOSITORY / "docs/README.md")
    pages = {str(page.path.relative_to(index.path.parent)) for page in DOCS if page != index}
    assert "docs/README.md" in README.links
    assert pages <= set(index.links)


@each_page
def test_named_source_paths_exist(page):
    def is_missing(word):
        top, slash, _ = word.partition("/")
        is_module = top in PARTS and word.endswith((".py", "/"))
        root = REPOSITORY if top in TOPS else PACKAGE if is_module else None
        return slash and root and not any(root.glob(word.partition(":")[0].rstrip("/")))

    assert [word for span in page.code_spans for word in span.split() if is_missing(word)] == []


@each_page
def test_named_keys_are_in_the_schema(page):
    key = re.compile(rf"(?<![\w./])(?:{'|'.join(Config.model_fields)})\.(\w+)\b(?!\()")
    named = (found for span in page.code_spans for found in key.finditer(span))
    known = {*defaults(), *(marks_by_key() if str(page) == "embodied.md" else ())}
    assert {found[0] for found in named if found[1] not in FILE_TYPES} - known == set()


def test_named_functions_and_classes_are_in_their_files():
    text = (REPOSITORY / "docs/architecture.md").read_text(encoding="utf-8")
    stops = re.findall(r"\[`(\S+)`\]\(\.\./(\S+\.py)\)", text)
    assert len(stops) > 10
    for name, file in stops:
        source = (REPOSITORY / file).read_text(encoding="utf-8")
        assert all(re.search(rf"(def|class) {part}\b", source) for part in name.split(".")), name


def test_troubleshooting_quotes_real_messages():
    text = (REPOSITORY / "docs/troubleshooting.md").read_text(encoding="utf-8")
    symptoms = re.findall(r"^\| (.*?) \|", text, re.MULTILINE)
    quotes = [q for cell in symptoms for q in re.findall(r"`(.*?)`", cell) if " " in q]
    assert len(quotes) > 20
    assert [quote for quote in quotes if not is_in_a_message(quote)] == []


def is_in_a_message(quote):
    pattern = re.compile(re.escape(quote).replace(r"\.\.\.", ".*"))
    return any(map(pattern.search, strings_of_the_package()))


@cache
def strings_of_the_package():
    trees = (ast.parse(file.read_bytes()) for file in PACKAGE.rglob("*.py"))
    strings = (REPOSITORY / "script/install.sh").read_text().splitlines()
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.JoinedStr):
            parts = (part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            strings.append("".join(parts))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.append(node.value)
    return strings
