import asyncio

import pytest

from agentic_rl.runtime.service_calls import ServiceCalls
from agentic_rl.services.http import ServiceError
from agentic_rl.tools import ToolError, bm25_search, http_search, jina_reader, serper_search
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


@pytest.mark.usefixtures("no_backoff")
def test_a_busy_retriever_is_asked_again_off_the_episodes_clock():
    found = {"result": [[{"document": {"contents": "a passage"}, "score": 1}]]}
    answers = iter([(429, "", {"Retry-After": 0.2}), (200, found)])
    calls = ServiceCalls()
    with service(lambda _: next(answers, (503, "down"))) as (url, heard), calls.as_current():
        assert call(http_search(url), query='a "b"') == "[1] a passage"
        with pytest.raises(ServiceError, match="503: down"):
            call(http_search(url), query="c")
    assert heard[0][1] == {"queries": ['a "b"'], "topk": 3, "topk_rerank": 3, "return_scores": True}
    assert (calls.excused_s >= 0.2, calls.outage.status) == (True, 503)


def test_a_reranker_gives_its_documents_as_text():
    def rerank(body):
        return 200, {"result": [[{"document": '"T"\nwords', "score": 1}] * body["topk_rerank"]]}

    with service(rerank) as (url, _):
        assert call(http_search(url, results=2), query="a") == '[1] "T"\nwords\n[2] "T"\nwords'


def test_serper_and_its_quota(monkeypatch):
    monkeypatch.setenv("SERPER_API_KEY", "key")
    hit = {"title": "T", "link": "https://example.org", "snippet": "S"}
    answers = iter([(200, {"organic": [hit]}), (400, "Not enough credits")])
    with service(lambda _: next(answers)) as (url, heard):
        assert (
            call(serper_search(url=url, api_key_env="SERPER_API_KEY"), query="q")
            == "[1] T (https://example.org)\nS"
        )
        with pytest.raises(ServiceError, match="credits"):
            call(serper_search(url=url), query="q")
    assert (heard[0][0]["X-API-KEY"], heard[0][1]["q"]) == ("key", "q")
    assert "X-API-KEY" not in heard[1][0]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        *(((status, {"code": status}), ToolError) for status in (403, 413, 422, 451)),
        ((402, ""), ServiceError),
        ((403, "<!DOCTYPE html>Blocked"), ServiceError),
    ],
)
def test_jina_tells_a_bad_page_from_its_own_failure(answer, error, monkeypatch):
    monkeypatch.setenv("JINA_API_KEY", "key")
    answers, page = iter([(200, "long text"), answer]), "https://example.org/?a=1#b"
    with service(lambda _: next(answers)) as (url, heard), (calls := ServiceCalls()).as_current():
        reader = jina_reader(url=url, max_chars=4)
        assert call(reader, url=page) == "long\n[cut]"
        for address, expected in (("file:///a", ToolError), (page, error)):
            with pytest.raises(expected):
                call(reader, url=address)
    assert (heard[0][1], heard[0][0]["Authorization"]) == ({"url": page}, None)
    assert bool(calls.outage) == (error is ServiceError)
