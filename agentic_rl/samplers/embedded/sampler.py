"""The embedded sampler's async face: requests in, samples out, sleep and new weights."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.devices.offload import Offload
from agentic_rl.devices.profiling import Tracer
from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import can_branch
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.embedded.choice import choose
from agentic_rl.samplers.embedded.cohorts import CohortDecoder
from agentic_rl.samplers.embedded.forest import ForestDecoder
from agentic_rl.samplers.embedded.scheduler import Capacity, Generation
from agentic_rl.samplers.reply import ReplyRules
from agentic_rl.weights.transports import BucketMeta, Transport


class EmbeddedSampler:
    """A `HostedSampler`. Use it from one event loop."""

    is_dead = False  # it has no other process

    def __init__(
        self,
        folder: Path,
        settings: SamplerSettings,
        *,
        discards_weights: bool = False,
        **capacity: int,
    ) -> None:
        self._settings = settings
        settings.device.choose_kernels()
        kind = ForestDecoder if can_branch(read_config(folder)) else CohortDecoder
        self._decoder = kind(folder, settings, Capacity(**capacity))
        self._memory, self._discards_weights = Offload(), discards_weights
        self.max_running = Capacity(**capacity).max_running
        self._rules = ReplyRules.read(folder, settings.context_tokens, settings.template)
        self._stale: dict[str, Tensor] = {}  # still to be replaced in this update
        self._version: int | None = 0  # None while the weights are half loaded
        self._pending: dict[Generation, asyncio.Future[Sample]] = {}
        self._arrivals: list[Generation] = []
        self._leaving: set[Generation] = set()  # to be handed over once the pass has ended
        self._is_awake = True
        self._engine: asyncio.Task[None] | None = None
        # The model runs beside the event loop, so that requests can join between its steps.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._tracer = Tracer(settings.device, "sampler")

    @property
    def computed_tokens(self) -> int:
        return self._decoder.computed_tokens

    async def sample(self, request: SampleRequest) -> Sample:
        generation = Generation(request, self._rules)
        future = self._pending[generation] = asyncio.get_running_loop().create_future()
        self._arrivals.append(generation)
        self._keep_running()
        return await future

    async def hand_over(self, most: int) -> None:
        self._leaving.update(list(self._pending)[::-1][:most])
        if not self._engine:
            self._send_away()

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        self._receiver = transport.open_receiver(first_receiver)

    async def pause(self) -> None:
        self._is_awake = False
        if self._engine:
            await self._engine
        self._arrivals = list(self._pending)

    async def sleep(self) -> None:
        await self.pause()
        self._decoder.free()
        if self._discards_weights:
            self._version = None
            self._memory.discard(self._decoder.model.parameters())
        self._settings.device.release_cached_memory()

    async def begin_update(self) -> None:
        if self._is_awake or self._engine:
            raise RuntimeError("the sampler must be paused or asleep to load weights")
        self._version = None
        self._memory.restore()
        self._stale = dict(self._decoder.parameters())

    async def load(self, metas: list[BucketMeta]) -> None:
        [meta] = metas
        await self._on_own_thread(self._load, meta)

    async def finish_update(self, version: int) -> None:
        if self._stale:
            raise ValueError(f"the sampler got no new value for {', '.join(sorted(self._stale))}")
        self._version = version

    async def wake(self) -> None:
        if self._version is None:
            raise RuntimeError(
                "the sampler cannot wake: it needs a weight update, or one did not finish"
            )
        if not self._is_awake:
            self._start_with_empty_cache()

    async def trace(self, folder: Path | None) -> None:
        await self._on_own_thread(self._tracer.switch, folder)

    async def close(self) -> None:
        await self.pause()
        self._thread.shutdown()

    async def _on_own_thread(self, work: Callable[..., None], *args: object) -> None:
        """All arithmetic. OpenMP gives each calling thread a team, and with more threads than
        cores they sleep between operations, and decoding takes a third longer."""
        await asyncio.wrap_future(self._thread.submit(work, *args))

    def _load(self, meta: BucketMeta) -> None:
        for name, tensor in meta.receive(self._receiver).items():
            if name not in self._stale or self._stale[name].shape != tensor.shape:
                raise ValueError(f"the sampler has no place for {name} {list(tensor.shape)}")
            self._stale.pop(name).copy_(tensor)
        self._settings.device.synchronize()

    def _start_with_empty_cache(self) -> None:
        self._pending = {g: future for g, future in self._pending.items() if not future.done()}
        self._arrivals = list(self._pending)
        self._decoder.start_empty()
        self._is_awake = True
        self._keep_running()

    def _keep_running(self) -> None:
        if self._is_awake and self._pending and not self._engine:
            self._engine = asyncio.create_task(self._run())

    async def _run(self) -> None:
        try:
            while self._pending and self._is_awake:
                for generation in self._arrivals:
                    self._decoder.add(generation)
                self._arrivals.clear()
                await self._on_own_thread(self._step)
                self._retire()
        except Exception as error:
            self._fail_pending(error)
        finally:
            self._engine = None

    def _step(self) -> None:
        assert self._version is not None
        ready, logits = self._decoder.advance()
        heartbeat.beat()
        if logits is not None:
            choices = choose(logits, ready, self._rules.ends)
            for generation, (token, logprob, likeliest) in zip(ready, choices, strict=True):
                generation.append(token, logprob, self._version, likeliest)

    def _send_away(self) -> None:
        for generation in self._leaving & self._pending.keys():
            if not (generation.finish_reason or self._pending[generation].done()):
                self._pending[generation].set_exception(generation.handed_over())
        self._leaving.clear()

    def _retire(self) -> None:
        self._send_away()
        for generation, future in list(self._pending.items()):
            if generation.finish_reason and not future.done():
                if error := generation.error:  # its own, so its batch mates go on
                    future.set_exception(error)
                else:
                    future.set_result(self._result(generation))
            if future.done() and generation not in self._arrivals:
                self._decoder.remove(generation)
                del self._pending[generation]

    def _result(self, generation: Generation) -> Sample:
        if not isinstance(self._decoder, ForestDecoder):
            return generation.result()
        assert self._version is not None
        return replace(generation.result(), routes=self._decoder.routes(generation, self._version))

    def _fail_pending(self, error: Exception) -> None:
        """The cache may now list slots that were never filled, so it starts afresh."""
        for future in self._pending.values():
            if not future.done():
                future.set_exception(error)
        self._pending.clear()
        self._arrivals.clear()
        if self._is_awake:
            self._start_with_empty_cache()
