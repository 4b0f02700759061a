"""vLLM behind a gate: requests reach the engine only while it is wholly awake."""

import asyncio
import itertools
import math
import pickle
from contextlib import aclosing
from pathlib import Path
from typing import Any

from vllm import TokensPrompt
from vllm.v1.engine.async_llm import AsyncLLM

from agentic_rl.core.sampling import Sample, SampleRequest
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.reply import GrowingReply, ReplyRules
from agentic_rl.samplers.vllm.engine import sampling_params, start_engine
from agentic_rl.weights.transports import BucketMeta, Transport


class VllmSampler:
    """A `HostedSampler`. vLLM's own pause is no gate: waking the weights alone already ends it."""

    def __init__(self, engine: AsyncLLM, rules: ReplyRules, sleep_level: int | None) -> None:
        self._engine = engine
        self._rules = rules
        self._sleep_level = sleep_level
        self._version: int | None = 0  # None while the weights are discarded or half loaded
        self._asleep: set[str] = set()  # vLLM's tags for the memory that it has given up
        self._is_closed = False
        self._open = asyncio.Event()
        self._open.set()
        self._names = map(str, itertools.count())
        self._in_engine: set[str] = set()
        self.reused_tokens = 0  # of prompts, from the prefix cache

    @classmethod
    async def start(
        cls, folder: Path, settings: SamplerSettings, sleep_level: int | None
    ) -> "VllmSampler":
        rules = ReplyRules.read(folder, settings.context_tokens, settings.template)
        sampler = cls(start_engine(folder, settings), rules, sleep_level)
        await sampler._on_workers("adapt", pickle.dumps(settings.device))
        return sampler

    @property
    def is_dead(self) -> bool:
        return self._engine.errored and not self._is_closed

    async def sample(self, request: SampleRequest) -> Sample:
        reply = GrowingReply(request, self._rules)
        while not reply.finish_reason:
            while not self._open.is_set():
                await self._open.wait()
            await self._extend(reply, derive_seed(request.seed, len(reply.logprobs)))
        return reply.result()

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        await self._on_workers("join_transport", pickle.dumps(transport), first_receiver)

    async def pause(self) -> None:
        self._open.clear()
        while self._in_engine:  # again, in case a request was past the gate but not yet added
            await self._engine.abort(list(self._in_engine))
            await asyncio.sleep(0.001)

    async def sleep(self) -> None:
        await self.pause()
        if self._sleep_level == 2:
            self._version = None
        await self._engine.sleep(self._sleep_level)
        self._asleep = {"weights", "kv_cache"}

    async def begin_update(self) -> None:
        if self._open.is_set():
            raise RuntimeError("the sampler must be paused or asleep to load weights")
        self._version = None
        await self._wake_memory("weights")
        await self._on_workers("forget_weights")

    async def load(self, metas: list[BucketMeta]) -> None:
        await self._on_workers("load_bucket", pickle.dumps(metas))

    async def finish_update(self, version: int) -> None:
        if missing := set().union(*await self._on_workers("missing_weights")):
            raise ValueError(f"the sampler got no new value for {', '.join(sorted(missing))}")
        if not await self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache, which holds the old weights'")
        self._version = version

    async def wake(self) -> None:
        if self._version is None:
            raise RuntimeError("the sampler cannot wake: its last weight update did not finish")
        await self._wake_memory("weights")
        await self._wake_memory("kv_cache")
        self._open.set()

    async def trace(self, folder: Path | None) -> None:
        await self._on_workers("switch_trace", pickle.dumps(folder))

    async def close(self) -> None:
        await self.pause()
        self._is_closed = True
        self._engine.shutdown()

    async def _extend(self, reply: GrowingReply, seed: int) -> None:
        """Adds tokens, all of one version, until the reply ends or a pause aborts it."""
        name, version = next(self._names), self._version
        assert version is not None
        prompt = TokensPrompt(prompt_token_ids=list(reply.tokens))
        params = sampling_params(reply, seed, self._rules.ends)
        outputs = self._engine.generate(prompt, params, name, priority=-reply.urgent)
        self._in_engine.add(name)
        try:
            async with aclosing(outputs):  # leaving early aborts the request
                async for output in outputs:
                    _take_tokens(reply, output.outputs[0], version)
                    if reply.finish_reason and not output.finished:
                        break
            self.reused_tokens += output.num_cached_tokens or 0
        finally:
            self._in_engine.remove(name)

    async def _wake_memory(self, tag: str) -> None:
        if tag in self._asleep:
            await self._engine.wake_up([tag])
            self._asleep.remove(tag)

    async def _on_workers(self, method: str, *args: Any) -> list[Any]:
        return await self._engine.collective_rpc(method, args=args)


def _take_tokens(reply: GrowingReply, completion: Any, version: int) -> None:
    for index, token in enumerate(completion.token_ids):
        if not math.isfinite(logprob := completion.logprobs[index][token].logprob):
            raise FloatingPointError("the model's logits are not finite; its weights have diverged")
        if not reply.finish_reason:
            reply.append(token, logprob, version)
    if not reply.finish_reason and completion.finish_reason not in (None, "abort"):
        raise RuntimeError(f"vLLM ended a reply early, for the reason {completion.finish_reason!r}")
