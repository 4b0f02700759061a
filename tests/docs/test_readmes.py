"""The two READMEs say the same, and their figures are the measured ones."""

import re

from tests.docs.pages import README, README_ZH, without_comment
from tests.support.jobs import REPOSITORY

NUMBER = re.compile(r"\d+(?:\.\d+)*")


def test_they_have_the_same_blocks_but_for_comments():
    def code(page):
        return [
            (block.language, block.file, list(map(without_comment, block.text.splitlines())))
            for block in page.blocks
        ]

    assert code(README_ZH) == code(README)


def test_they_have_the_same_figures():
    assert sorted(NUMBER.findall(README_ZH.text)) == sorted(NUMBER.findall(README.text))


def test_they_have_the_same_names_and_links_and_link_each_other():
    assert set(README_ZH.code_spans) == set(README.code_spans)
    assert (README.links[0], README_ZH.links[0]) == ("README.zh-CN.md", "README.md")
    assert sorted(README_ZH.links[1:]) == sorted(README.links[1:])


def test_the_headline_figures_are_those_of_the_performance_page():
    measured = (REPOSITORY / "docs/performance.md").read_text(encoding="utf-8")
    figures = re.findall(r"\d+\.\d+x|\b[01]\.\d{3}\b", README.text)
    assert figures
    assert [figure for figure in figures if figure not in measured] == []
