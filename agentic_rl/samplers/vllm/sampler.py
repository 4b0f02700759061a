"""vLLM behind a gate: requests reach the engine only while it is wholly awake."""

import asyncio
import math
import pickle
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import RequestOutputKind
from vllm.v1.engine.async_llm import AsyncLLM

from agentic_rl.core.routes import Routes
from agentic_rl.core.sampling import SampleRequest
from agentic_rl.models.architecture import read_config
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.gate import GatedSampler, require_replaced, take_token
from agentic_rl.samplers.reply import GrowingReply, ReplyRules
from agentic_rl.samplers.routes import first_wanted, routes_of
from agentic_rl.samplers.vllm.constraints import extra_args
from agentic_rl.samplers.vllm.drawing import DRAWN_KEY, SEED_KEY
from agentic_rl.samplers.vllm.engine import start_engine
from agentic_rl.samplers.vllm.prompts import Prompts
from agentic_rl.samplers.vllm.routes import RouteReader
from agentic_rl.weights.transports import BucketMeta, Transport

_LOWEST_TEMPERATURE = 0.01  # vLLM silently raises lower ones to this


class VllmSampler(GatedSampler):
    """A `HostedSampler`. vLLM's own pause is no gate: waking the weights alone already ends it.

    The engines of one replica step together, so each call but `sample` must be made on them all.
    """

    def __init__(
        self, engine: AsyncLLM, folder: Path, rules: ReplyRules, sleep_level: int | None
    ) -> None:
        super().__init__(rules)
        self._engine, self._prompts = engine, Prompts(engine, folder)
        self._own_engines = engine.engine_core.core_engines  # several only outside a training run
        self._has_peers = engine.vllm_config.parallel_config.data_parallel_size > 1
        self._is_halted = False  # together with its peers
        self.max_running: int = engine.vllm_config.scheduler_config.max_num_seqs
        gives_routes = engine.model_config.enable_return_routed_experts
        self._read_routes = RouteReader(read_config(folder)) if gives_routes else None
        self._sleep_level = sleep_level
        self._asleep: set[str] = set()  # vLLM's tags for the memory that it has given up
        self._is_closed = False

    @classmethod
    async def start(
        cls, folder: Path, settings: SamplerSettings, sleep_level: int | None
    ) -> "VllmSampler":
        rules = ReplyRules.read(folder, settings.context_tokens, settings.template)
        sampler = cls(start_engine(folder, settings), folder, rules, sleep_level)
        await sampler._on_workers("adapt", pickle.dumps(settings.device), str(folder))
        return sampler

    @property
    def is_dead(self) -> bool:
        return self._engine.errored and not self._is_closed

    async def connect(self, transport: Transport, first_receiver: int) -> None:
        await self._on_workers("join_transport", pickle.dumps(transport), first_receiver)

    async def pause(self) -> None:
        await self._close_gate()
        # An engine with no requests still steps for its peers, and would wait for one that loads.
        if self._has_peers and not self._is_halted:
            await self._engine.pause_generation(clear_cache=False)
            self._is_halted = True

    async def sleep(self) -> None:
        await self._close_gate()
        if self._sleep_level == 2:
            self._version = None
        await self._engine.sleep(self._sleep_level)
        self._asleep, self._is_halted = {"weights", "kv_cache"}, self._has_peers

    async def begin_update(self) -> None:
        self._forget_version()
        await self._wake_memory("weights")
        await self._on_workers("forget_weights")

    async def load(self, metas: list[BucketMeta]) -> None:
        await self._on_workers("load_bucket", pickle.dumps(metas))

    async def finish_update(self, version: int) -> None:
        require_replaced(await self._on_workers("finish_loading"))
        if not await self._engine.reset_prefix_cache():
            raise RuntimeError("vLLM did not clear its prefix cache, which holds the old weights'")
        await self._engine.reset_encoder_cache()
        self._version = version

    async def wake(self) -> None:
        self._require_version()
        await self._wake_memory("weights")
        await self._wake_memory("kv_cache")
        if self._is_halted:
            await self._engine.resume_generation()  # which waits until the peers are awake too
            self._is_halted = False
        self._open.set()

    async def trace(self, folder: Path | None) -> None:
        await self._on_workers("switch_trace", pickle.dumps(folder))

    async def close(self) -> None:
        await self.pause()
        self._is_closed = True
        self._engine.shutdown()

    async def _prompt(self, reply: GrowingReply, request: SampleRequest) -> Any:
        return await self._prompts.make(list(reply.tokens), request.images)

    async def _abort(self, names: list[str]) -> None:
        await self._engine.abort(names)

    async def _extend(
        self, reply: GrowingReply, request: SampleRequest, prompt: Any
    ) -> Routes | None:
        name, version, before = next(self._names), self._version, len(reply.tokens)
        assert version is not None
        params = sampling_params(reply, derive_seed(request.seed, 0), self._rules)
        start = first_wanted(request.known_routes, version, before)
        params.routed_experts_prompt_start = start
        engine = request.group % len(self._own_engines) if len(self._own_engines) > 1 else None
        self._in_engine[name] = reply
        try:
            outputs = self._engine.generate(
                prompt, params, name, priority=-reply.urgent, data_parallel_rank=engine
            )
            async with aclosing(outputs):  # leaving early aborts the request
                async for output in outputs:
                    _take_tokens(reply, output.outputs[0], len(reply.tokens) - before, version)
                    if reply.finish_reason and not output.finished:
                        await self._engine.abort(name)  # only the last output has the routes
            self.reused_tokens += output.num_cached_tokens or 0
        finally:
            del self._in_engine[name]
        if not self._read_routes or len(reply.tokens) == before:
            return None
        experts = self._read_routes(output.outputs[0].routed_experts, len(reply.tokens) - 1 - start)
        return routes_of(reply.tokens, start, experts, version)

    async def _wake_memory(self, tag: str) -> None:
        if tag in self._asleep:
            await self._engine.wake_up([tag])
            self._asleep.remove(tag)

    async def _on_workers(self, method: str, *args: Any) -> list[Any]:
        """vLLM's own `collective_rpc` would drop the answers of all engines but the first."""
        call = partial(self._engine.engine_core._call_utility_async, "collective_rpc", method)
        answers = await asyncio.gather(
            *(call(None, args, None, engine=e) for e in self._own_engines)
        )
        return [answer for of_engine in answers for answer in of_engine]


def _take_tokens(reply: GrowingReply, completion: Any, taken: int, version: int) -> None:
    for index, token in enumerate(completion.token_ids[taken:], taken):
        scored = completion.logprobs[index]
        likeliest = ((id, each.logprob) for id, each in scored.items())
        take_token(reply, token, scored[token].logprob, version, likeliest)
    if not reply.finish_reason and completion.finish_reason not in (None, "abort"):
        raise RuntimeError(f"vLLM ended a reply early, for the reason {completion.finish_reason!r}")


def sampling_params(reply: GrowingReply, seed: int, rules: ReplyRules) -> SamplingParams:
    """vLLM's parameters for the rest of the reply."""
    settings, room = reply.settings, reply.max_length - len(reply.tokens)
    if 0 < settings.temperature < _LOWEST_TEMPERATURE:
        raise ValueError(f"with vLLM, temperature must be 0 or at least {_LOWEST_TEMPERATURE}")
    return SamplingParams(
        max_tokens=room,
        min_tokens=min(room, max(0, settings.min_new_tokens - len(reply.logprobs))),
        temperature=settings.temperature,
        top_k=(settings.top_k or 0) if settings.top_p else 1,
        top_p=settings.top_p or 1.0,
        min_p=settings.min_p,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        repetition_penalty=settings.repetition_penalty,
        extra_args={SEED_KEY: seed, DRAWN_KEY: len(reply.logprobs), **extra_args(reply)},
        logprobs=reply.wanted_alternatives,  # beside the chosen token's
        flat_logprobs=True,
        detokenize=False,
        ignore_eos=True,
        stop_token_ids=sorted(rules.ends),
        logit_bias=dict.fromkeys(rules.banned, -math.inf) or None,
        # Stop strings are ours to find, as they may span a weight update. Not as deltas, as vLLM
        # loses the routes where it merges two of those.
        output_kind=(
            RequestOutputKind.CUMULATIVE if reply.is_followed else RequestOutputKind.FINAL_ONLY
        ),
    )
