"""The embedded sampler's async face: requests in, samples out, sleep and new weights."""

import asyncio
from collections.abc import AsyncIterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch import Tensor
from transformers import AutoTokenizer

from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.samplers.embedded.choice import choose
from agentic_rl.samplers.embedded.generation import Generation
from agentic_rl.samplers.embedded.model import CachedModel
from agentic_rl.samplers.embedded.scheduler import Scheduler
from agentic_rl.samplers.embedded.settings import EmbeddedSettings
from agentic_rl.weights.architecture import end_token_ids

_CACHE_SHARE = 1 / 8  # of the device's memory


class EmbeddedSampler:
    """Use from one event loop. Requests that arrive while it sleeps wait for `wake`."""

    def __init__(self, folder: Path, settings: EmbeddedSettings) -> None:
        self._settings = settings
        self._model = CachedModel(folder, settings.device, settings.dtype)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        self._decode = tokenizer.decode
        self._ends = end_token_ids(folder, tokenizer.eos_token_id)
        self._version: int | None = 0  # None while the weights are half loaded
        self._pending: dict[Generation, asyncio.Future[Sample]] = {}
        self._arrivals: list[Generation] = []
        self._scheduler: Scheduler | None = None
        self._engine: asyncio.Task[None] | None = None
        # The model runs beside the event loop, so that requests can join between its steps.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self.computed_tokens = 0
        self.wake()

    async def sample(self, request: SampleRequest) -> Sample:
        self._check(request.prompt_ids)
        generation = Generation(request, self._settings.context_tokens)
        future = self._pending[generation] = asyncio.get_running_loop().create_future()
        self._arrivals.append(generation)
        self._keep_running()
        return await future

    async def sleep(self) -> None:
        """Free the cache. Requests under way keep their tokens, and go on after `wake`."""
        self._scheduler = None
        if self._engine:
            await self._engine
        self._arrivals = list(self._pending)
        for generation in self._arrivals:
            generation.slots = []
        self._model.allocate(0)
        self._settings.device.release_cached_memory()

    async def load_weights(self, buckets: AsyncIterable[dict[str, Tensor]], version: int) -> None:
        """Replace every weight. Only while asleep, so that no cached prefix outlives them."""
        if self._scheduler or self._engine:
            raise RuntimeError("the sampler must be asleep to load weights")
        self._version = None
        stale = dict(self._model.parameters())
        async for bucket in buckets:
            for name, tensor in bucket.items():
                if name not in stale or stale[name].shape != tensor.shape:
                    raise ValueError(f"the sampler has no place for {name} {list(tensor.shape)}")
                stale.pop(name).copy_(tensor)
        if stale:
            raise ValueError(f"the sampler got no new value for {', '.join(sorted(stale))}")
        self._version = version

    def wake(self) -> None:
        if self._version is None:
            raise RuntimeError("the sampler cannot wake: its last weight update did not finish")
        if self._scheduler:
            return
        settings = self._settings
        fitting = settings.device.memory_bytes() * _CACHE_SHARE / self._model.bytes_per_token
        slots = max(settings.cache_tokens or int(fitting), settings.context_tokens)
        self._model.allocate(slots)
        self._scheduler = Scheduler(slots, settings.step_tokens, settings.max_running)
        self._keep_running()

    def _check(self, prompt: list[int]) -> None:
        limit, vocabulary = self._settings.context_tokens, self._model.config.vocab_size
        if not 0 < len(prompt) < limit:
            raise ValueError(f"a prompt needs 1 to {limit - 1} tokens, not {len(prompt)}")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"the prompt has an id outside the vocabulary of {vocabulary}")

    def _keep_running(self) -> None:
        if self._scheduler and self._pending and not self._engine:
            self._engine = asyncio.create_task(self._run(self._scheduler))

    async def _run(self, scheduler: Scheduler) -> None:
        try:
            while self._pending and self._scheduler:
                for generation in self._arrivals:
                    scheduler.add(generation)
                self._arrivals.clear()
                await asyncio.wrap_future(self._thread.submit(self._step, scheduler))
                self._retire(scheduler)
        except Exception as error:
            self._fail_pending(error)
        finally:
            self._engine = None

    def _step(self, scheduler: Scheduler) -> None:
        assert self._version is not None
        if chunks := scheduler.next_chunks():
            self._model.read(chunks)
            self.computed_tokens += sum(chunk.length for chunk in chunks)
        if ready := [generation for generation in scheduler.running if generation.is_read]:
            logits = self._model.logits_after([generation.slots[-1] for generation in ready])
            for generation, choice in zip(ready, choose(logits, ready, self._ends), strict=True):
                generation.versions.setdefault(self._version, len(generation.logprobs))
                generation.append(*choice, self._ends, self._decode)

    def _retire(self, scheduler: Scheduler) -> None:
        for generation, future in list(self._pending.items()):
            if generation.finish_reason and not future.cancelled():
                future.set_result(generation.result())
            if future.done() and generation not in self._arrivals:
                scheduler.remove(generation)
                del self._pending[generation]

    def _fail_pending(self, error: Exception) -> None:
        """The cache may now list slots that were never filled, so it starts afresh."""
        for future in self._pending.values():
            if not future.done():
                future.set_exception(error)
        self._pending.clear()
        self._arrivals.clear()
        if self._scheduler:
            self._scheduler = None
            self.wake()
