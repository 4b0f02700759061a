"""Reading a reply while it is sampled."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace

from agentic_rl.agents.call_options import Draft
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.sampling import Sample, SampledToken, Sampler, SampleRequest

_MOST_GROWTH = 256  # a reply is read again once it has grown by one part in so many


def before_marks(text: str, marks: Iterable[str]) -> str:
    """The text up to the first of these marks, and without an end that may become one."""
    marks = list(marks)
    found = (at for mark in marks if (at := text.find(mark)) >= 0)
    return without_begun(text[: min(found, default=None)], marks)


def without_begun(text: str, marks: Iterable[str]) -> str:
    """The text without an end that may become one of these marks."""
    ends = ((n, n < len(m)) for m in marks for n in range(1, len(m) + 1) if text.endswith(m[:n]))
    length, is_unfinished = max(ends, default=(0, False))
    return text[:-length] if is_unfinished else text


class DraftSampler:
    """A `Sampler` for one call. It shows a draft of the escaped text, at first and as that grows.

    If it is cancelled, it returns the tokens that it has shown, as a client may have acted on them.
    """

    def __init__(
        self,
        sampler: Sampler,
        codec: TextCodec,
        draft: Callable[[str], Draft],
        show: Callable[[Draft], None],
    ) -> None:
        self._sampler, self._codec, self._draft, self._show = sampler, codec, draft, show
        self._loop = asyncio.get_running_loop()
        self._tokens: list[SampledToken] = []
        self._ids: list[int] = []
        self._has_begun_anew = False  # on another sampler, with other tokens
        self._due = 1  # how many ids there must be for the next reading
        self._has_grown = asyncio.Event()
        self._lines, self._ids_in_lines = "", 0  # the whole lines, which are decoded only once

    async def sample(self, request: SampleRequest) -> Sample:
        self._show(latest := self._draft(""))
        sampling = asyncio.create_task(self._sampler.sample(replace(request, listener=self._add)))
        sampling.add_done_callback(lambda _: self._has_grown.set())
        shown = 0
        try:
            while await self._has_grown.wait() and not sampling.done():
                self._has_grown.clear()
                length = len(self._ids)
                is_stop = self._ids[length - 1] in request.settings.stop_ids
                if (draft := self._draft(self._text(length - is_stop))) != latest:
                    shown = length  # and not while a tool call is held back
                    self._show(latest := draft)
        except asyncio.CancelledError:
            if not shown:
                raise
            return _as_sample(self._tokens[:shown])
        finally:
            sampling.cancel()
        sample = sampling.result()
        if sample.ids[: len(self._ids)] != self._ids:
            raise RuntimeError("a sampler was replaced, and its reply was already partly sent")
        return sample

    def _add(self, place: int, token: SampledToken) -> None:
        if place < len(self._ids):
            self._has_begun_anew |= token.id != self._ids[place]
        elif place == len(self._ids) and not self._has_begun_anew:
            self._tokens.append(token)
            self._ids.append(token.id)
            if len(self._ids) >= self._due:
                self._due = len(self._ids) + len(self._ids) // _MOST_GROWTH + 1
                self._loop.call_soon_threadsafe(self._has_grown.set)

    def _text(self, length: int) -> str:
        # After a token, as SentencePiece drops the space that begins a text.
        start = max(self._ids_in_lines - 1, 0)
        before = self._decoded(self._ids[start : self._ids_in_lines])
        text = self._lines + self._decoded(self._ids[start:length]).removeprefix(before)
        if text.endswith("\n") and self._ids[length - 1] not in self._codec.ends:
            self._lines, self._ids_in_lines = text, length
        return text.rstrip("\ufffd")  # a character whose other bytes are still to come

    def _decoded(self, ids: list[int]) -> str:
        return self._codec.decode_reply(ids).escaped if ids else ""


def _as_sample(tokens: list[SampledToken]) -> Sample:
    ids, logprobs, versions = map(list, zip(*tokens, strict=True))
    changes = tuple((at, v) for at, v in enumerate(versions) if at and v != versions[at - 1])
    return Sample(ids, logprobs, "length", versions[0], changes, alternatives=((),) * len(ids))
