"""SGLang behind the gate. Nothing here imports it."""

import pickle
from contextlib import aclosing
from pathlib import Path
from typing import Any

from agentic_rl.core.sampling import SampleRequest
from agentic_rl.devices.device import Device
from agentic_rl.errors import UserError
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.gate import GatedSampler, require_replaced, take_token
from agentic_rl.samplers.reply import GrowingReply, ReplyRules
from agentic_rl.samplers.sglang.choice import Order
from agentic_rl.samplers.sglang.client import EngineClient
from agentic_rl.weights.transports import BucketMeta, Transport


class SglangSampler(GatedSampler):
    """A `HostedSampler`."""

    def __init__(self, engine: EngineClient, rules: ReplyRules, sleep_level: int | None) -> None:
        super().__init__(rules)
        self._engine, self._sleep_level = engine, sleep_level
        self._is_closed = False

    async def start(self, arguments: dict[str, Any], device: Device) -> None:
        rules = self._rules
        try:
            if (room := await self._engine.call("start", arguments)) < rules.context_tokens:
                raise UserError(
                    f"SGLang's cache has room for a request of {room} tokens, and the context is "
                    f"{rules.context_tokens}; lower rollout.max_context_tokens, or raise "
                    "rollout.memory_fraction or rollout.tensor_parallel"
                )
            await self._on_ranks("adapt", device, arguments["model_path"], rules.ends, rules.banned)
            self.max_running: int = min(await self._on_ranks("max_running"))
        except BaseException:
            self._engine.kill()
            raise

    @property
    def is_dead(self) -> bool:
        return self._engine.has_ended and not self._is_closed

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        await self._on_ranks("join_transport", transport, first_receiver)

    async def pause(self) -> None:
        await self._close_gate()
        await self._engine.call("drain")  # a cancelled request may still be leaving

    async def sleep(self) -> None:
        await self.pause()
        if self._sleep_level == 2:
            self._version = None
        await self._on_ranks("sleep", self._sleep_level == 1)

    async def begin_update(self) -> None:
        self._forget_version()
        await self._on_ranks("forget_weights")

    async def load(self, metas: list[BucketMeta]) -> None:
        await self._on_ranks("load_bucket", metas)

    async def finish_update(self, version: int) -> None:
        require_replaced(await self._on_ranks("finish_loading"))
        if not await self._clear_cache():
            raise RuntimeError("SGLang did not clear its prefix cache, which is the old weights'")
        self._version = version

    async def wake(self) -> None:
        self._require_version()
        await self._on_ranks("wake")
        self._open.set()

    async def trace(self, folder: Path | None) -> None:
        await self._on_ranks("switch_trace", folder)

    async def close(self) -> None:
        self._is_closed = True
        try:
            if not self._engine.has_ended:
                await self.pause()
        finally:
            await self._engine.close()

    async def _prompt(self, reply: GrowingReply, request: SampleRequest) -> list[int]:
        if request.images:
            raise UserError("the sglang sampler takes no images; use another rollout.backend")
        return reply.tokens

    async def _extend(self, reply: GrowingReply, request: SampleRequest, prompt: Any) -> None:
        name, version = next(self._names), self._version
        assert version is not None
        seed = derive_seed(request.seed, 0)
        order = Order(reply.settings, seed, len(reply.logprobs), request.alternatives)
        room, ends = reply.max_length - len(reply.tokens), self._rules.ends
        self._in_engine[name] = reply
        try:
            parts = self._engine.stream(
                "generate", name, prompt, order, room, ends, reply.urgent, reply.is_followed
            )
            async with aclosing(parts):  # leaving early aborts the request
                async for part in parts:
                    tokens, ending, reused = part
                    for token, logprob, likeliest in tokens:
                        take_token(reply, token, logprob, version, likeliest)
                    if reply.finish_reason and not ending:
                        break
            self.reused_tokens += reused
            if not reply.finish_reason and ending != "abort":
                raise RuntimeError(f"SGLang ended a reply early, for the reason {ending!r}")
        finally:
            del self._in_engine[name]

    async def _abort(self, names: list[str]) -> None:
        await self._engine.call("abort", names)

    async def _clear_cache(self) -> bool:
        return all(await self._on_ranks("clear_cache"))

    async def _on_ranks(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of each `Rank`."""
        return await self._engine.call("on_ranks", method, pickle.dumps(args))
