"""Tools that search a corpus or the web. A service's failure is raised, so it is never a reward."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from agentic_rl.data.store import place_of
from agentic_rl.data.tasks import read_tasks
from agentic_rl.runtime.service_calls import noted_outage, waiting
from agentic_rl.services.http import ServiceError, origin, request, retrying, shown
from agentic_rl.services.providers import checked_url, read_key
from agentic_rl.tools.tool import Tool, ToolError, as_tool

# Chinese and Japanese have no spaces, so each character is a word.
_IDEOGRAPH = "\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[{_IDEOGRAPH}]|[^\W{_IDEOGRAPH}]+"
_SERPER, _JINA = "https://google.serper.dev/search", "https://r.jina.ai/"
_PAGES_FAULT = (400, 403, 413, 422, 451)  # Jina's statuses for a page that cannot be had
_ATTEMPTS = 8  # their delays outlast a per-minute limit
_TIMEOUT_S = 60.0


def bm25_search(corpus: str | Path | Sequence[str], *, results: int = 3) -> Tool:
    """A tool that searches a local corpus by its words.

    `corpus` is the passages, or a file of rows with `contents`, or `text` and maybe `title`.
    """
    try:
        import bm25s
    except ImportError as error:
        raise ImportError("bm25_search needs `pip install bm25s`") from error

    def words(texts: Iterable[str], **options: Any) -> Any:
        return bm25s.tokenize(texts, token_pattern=_WORD, show_progress=False, **options)

    passages = _read_corpus(Path(corpus)) if isinstance(corpus, str | Path) else list(corpus)
    if not passages:
        raise ValueError("the corpus has no passages")
    index = bm25s.BM25()
    index.index(words(passages), show_progress=False)

    def search(query: str) -> str:
        """Find passages that have these words."""
        asked, most = words([query], return_ids=False), min(results, len(passages))
        [found], [scores] = index.retrieve(asked, k=most, show_progress=False)
        return _listed(passages[at] for at, score in zip(found, scores, strict=True) if score > 0)

    return as_tool(search)


def http_search(url: str, *, results: int = 3) -> Tool:
    """A tool that asks a server with the protocol of Search-R1's retriever or reranker.

    `url` is the server's /retrieve.
    """
    checked_url(url)

    async def search(query: str) -> str:
        """Find passages about a question."""
        counts = {"topk": results, "topk_rerank": results}  # each server reads one of them
        body = {"queries": [query], **counts, "return_scores": True}
        [hits] = json.loads(await _ask(url, body, {}))["result"]
        documents = (hit["document"] for hit in hits[:results])
        return _listed(d if isinstance(d, str) else _passage(d, shown(url)) for d in documents)

    return as_tool(search)


def serper_search(*, results: int = 5, url: str = _SERPER, api_key_env: str | None = None) -> Tool:
    """Google's results, with the key in SERPER_API_KEY. Another `url` gets only a key you name."""
    if not api_key_env and origin(checked_url(url)) == origin(_SERPER):
        api_key_env = "SERPER_API_KEY"
    headers = {"X-API-KEY": read_key(api_key_env)} if api_key_env else {}

    async def search(query: str) -> str:
        """Search the web."""
        if not query.strip():
            raise ToolError("the query is empty")
        found = json.loads(await _ask(url, {"q": query, "num": results}, headers))
        hits = found.get("organic", [])[:results]
        return _listed(f"{h.get('title', '')} ({h['link']})\n{h.get('snippet', '')}" for h in hits)

    return as_tool(search)


def jina_reader(*, max_chars: int = 8000, url: str = _JINA, api_key_env: str | None = None) -> Tool:
    """A tool that reads a page through Jina, not from your network. JINA_API_KEY is optional."""
    service = checked_url(url)
    if not api_key_env and origin(url) == origin(_JINA) and os.environ.get("JINA_API_KEY"):
        api_key_env = "JINA_API_KEY"
    headers = {"Authorization": f"Bearer {read_key(api_key_env)}"} if api_key_env else {}

    async def read_page(url: str) -> str:
        """Read a web page as text."""
        if not re.fullmatch(r"https?://\S+", url):
            raise ToolError("the URL must begin with http:// or https://, and have no spaces")
        text = await _ask(service, {"url": url}, headers, _PAGES_FAULT)
        return text if len(text) <= max_chars else f"{text[:max_chars]}\n[cut]"

    return as_tool(read_page)


async def _ask(
    url: str, body: dict[str, Any], headers: dict[str, str], pages_fault: Sequence[int] = ()
) -> str:
    """A service's answer. Its failure is an outage, unless the status blames the model's page."""
    try:
        with waiting():
            return await retrying(_ATTEMPTS)(request, url, body, headers, _TIMEOUT_S)
    except ServiceError as error:
        is_firewall = error.body.lstrip().startswith("<")  # the services answer in JSON or text
        if error.status in pages_fault and not is_firewall:
            raise ToolError("that page cannot be read") from error
        noted_outage(error)
        raise


def _read_corpus(file: Path) -> list[str]:
    rows = read_tasks(file)
    return [_passage(row, place_of(rows, at, str(file))) for at, row in enumerate(rows)]


def _passage(row: Mapping[str, Any], place: str) -> str:
    if not isinstance(text := row.get("contents", row.get("text")), str):
        raise ValueError(f"{place}: a passage needs `contents` or `text`, and has {list(row)}")
    return f"{row['title']}\n{text}" if row.get("title") and "contents" not in row else text


def _listed(passages: Iterable[str]) -> str:
    lines = (f"[{number}] {text.strip()}" for number, text in enumerate(passages, start=1))
    return "\n".join(lines) or "Nothing was found."
