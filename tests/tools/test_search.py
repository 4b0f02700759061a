import asyncio

import pytest

from agentic_rl.tools import ToolError, bm25_search, http_search, jina_reader, serper_search
from agentic_rl.tools.services import ServiceError
from tests.support.services import service


def call(tool, **arguments):
    return asyncio.run(tool.run(arguments))


def test_bm25_over_a_file(tmp_path):
    rows = "Title;Text\nCats;They purr.\nDogs;They bark at cats.\n;熊猫吃竹子\n"
    (tmp_path / "corpus.csv").write_text(rows, "utf-16")
    search = bm25_search(tmp_path / "corpus.csv", results=5)
    assert (
        call(search, query="do cats purr?") == "[1] Cats\nThey purr.\n[2] Dogs\nThey bark at cats."
    )
    assert call(search, query="熊猫吃什么") == "[1] 熊猫吃竹子"
    assert {call(search, query=query) for query in ("", "the", "zebra")} == {"Nothing was found."}
    (tmp_path / "corpus.csv").write_text("body\nwords\n")
    with pytest.raises(ValueError, match="line 2: a passage needs `contents` or `text`"):
        bm25_search(tmp_path / "corpus.csv")


def test_a_busy_retriever_is_asked_again(monkeypatch):
    monkeypatch.setattr("agentic_rl.tools.services._RETRY_DELAYS_S", [0])
    found = {"result": [[{"document": {"contents": "a passage"}, "score": 1}]]}
    answers = iter([(429, ""), (200, found), (503, ""), (503, "down")])
    with service(lambda _: next(answers)) as (url, heard):
        assert call(http_search(url), query='a "b"') == "[1] a passage"
        with pytest.raises(ServiceError, match="503: down"):
            call(http_search(url), query="c")
    assert heard[0][1] == {"queries": ['a "b"'], "topk": 3, "return_scores": True}


def test_serper_and_its_quota(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "key")
    hit = {"title": "T", "link": "https://example.org", "snippet": "S"}
    answers = iter([(200, {"organic": [hit]}), (400, "Not enough credits")])
    with service(lambda _: next(answers)) as (url, heard):
        assert call(serper_search(url=url), query="q") == "[1] T (https://example.org)\nS"
        with pytest.raises(ServiceError, match="credits"):
            call(serper_search(url=url), query="q")
    assert (heard[0][0]["X-API-KEY"], heard[0][1]["q"]) == ("key", "q")


def test_jina_tells_a_bad_page_from_its_own_failure():
    answers, page = iter([(200, "long text"), (422, ""), (402, "")]), "https://example.org/?a=1#b"
    with service(lambda _: next(answers)) as (url, heard):
        reader = jina_reader(url=url, max_chars=4)
        assert call(reader, url=page) == "long\n[cut]"
        for address, error in (("file:///a", ToolError), (page, ToolError), (page, ServiceError)):
            with pytest.raises(error):
                call(reader, url=address)
    assert heard[0][1] == {"url": page}
