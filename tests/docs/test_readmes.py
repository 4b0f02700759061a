"""Each translation says what its English page says, and the README's figures are measured ones."""

import re

import pytest

from tests.docs.pages import ORIGINALS, README, Page, without_comment
from tests.support.jobs import REPOSITORY

NUMBER = re.compile(r"\d+(?:\.\d+)*")
each_translation = pytest.mark.parametrize(("translation", "original"), ORIGINALS.items(), ids=str)


@each_translation
def test_they_have_the_same_blocks_but_for_comments(translation, original):
    def code(page):
        return [
            (block.language, block.file, list(map(without_comment, block.text.splitlines())))
            for block in page.blocks
        ]

    assert code(translation) == code(original)


@each_translation
def test_they_have_the_same_figures(translation, original):
    assert sorted(NUMBER.findall(translation.text)) == sorted(NUMBER.findall(original.text))


@each_translation
def test_they_have_the_same_names_and_as_many_headings(translation, original):
    assert set(translation.code_spans) == set(original.code_spans)
    assert len(translation.anchors) == len(original.anchors)


@each_translation
def test_they_link_each_other_first(translation, original):
    assert target(translation, translation.links[0]) == original
    assert target(original, original.links[0]) == translation


@each_translation
def test_they_link_the_same_places_in_either_language(translation, original):
    def places(page):
        return sorted(place_in_english(page, link) for link in page.links[1:])

    assert places(translation) == places(original)


def test_the_headline_figures_are_those_of_the_performance_page():
    measured = (REPOSITORY / "docs/performance.md").read_text(encoding="utf-8")
    figures = re.findall(r"\d+\.\d+x|\b[01]\.\d{3}\b", README.text)
    assert figures
    assert [figure for figure in figures if figure not in measured] == []


def target(page, link):
    name = link.partition("#")[0]
    return Page((page.path.parent / name).resolve()) if name else page


def place_in_english(page, link):
    """A translated heading stands for the English one at the same position."""
    if "://" in link:
        return link
    linked, anchor = target(page, link), link.partition("#")[2]
    english = ORIGINALS.get(linked, linked)
    if anchor:
        anchor = english.anchors[linked.anchors.index(anchor)]
    return f"{english.path}#{anchor}"
