"""SGLang's `Engine`, serving the sampler that started this process."""

import asyncio
import inspect
import json
import os
import pickle
import signal
import socket
import traceback
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any

import sglang
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.io_struct import (
    AbortReq,
    GenerateReqInput,
    RpcReqInput,
    sock_recv,
    sock_send,
)

from agentic_rl.core.sampling import Alternatives
from agentic_rl.errors import UserError
from agentic_rl.samplers.sglang.channel import Channel
from agentic_rl.samplers.sglang.choice import ORDER_KEY, Order
from agentic_rl.samplers.sglang.rank import run_rank

_POLL_S = 0.005
# New tokens with their log-probs, why the request ended if it has, and its cached prompt tokens.
Part = tuple[list[tuple[int, float, Alternatives]], str | None, int]


class _Engine(Engine):
    run_scheduler_process_func = staticmethod(run_rank)

    @classmethod
    def _launch_detokenizer_subprocesses(cls, **_: object) -> tuple[list[Any], list[str]]:
        """With no tokenizer, that process would be sent nothing."""
        return [], []


class EngineServer:
    def __init__(self) -> None:
        self._rank_calls = ThreadPoolExecutor(1)  # one at a time, as they share a socket
        self._requests: set[str] = set()

    async def start(self, arguments: dict[str, Any]) -> int:
        """Returns how many tokens a request may have."""
        _skip_other_models(Path(arguments["model_path"]))
        self._engine = _Engine(**arguments)
        self._manager = self._engine.tokenizer_manager
        self._manager.auto_create_handle_loop()
        # A rank's death sends this. SGLang's own handler first waits, and looks for a debugger.
        asyncio.get_running_loop().add_signal_handler(signal.SIGQUIT, os._exit, 1)
        return self._manager.max_req_input_len

    async def generate(
        self,
        name: str,
        ids: list[int],
        order: Order,
        room: int,
        ends: frozenset[int],
        urgent: bool,
        streams: bool,
    ) -> AsyncIterator[Part]:
        request = GenerateReqInput(
            rid=_id_of(name),
            input_ids=ids,
            sampling_params={
                "max_new_tokens": room,
                "stop_token_ids": sorted(ends),
                "custom_params": {ORDER_KEY: order.to_text()},
            },
            return_logprob=True,
            top_logprobs_num=order.alternatives,
            stream=streams,
            priority=int(urgent),
        )
        sent = 0
        self._requests.add(name)
        try:
            async with aclosing(self._manager.generate_request(request)) as outputs:
                async for output in outputs:
                    about = output["meta_info"]
                    # Only the last ones, as an abort in the queue repeats those that were streamed.
                    count, sent = about["completion_tokens"] - sent, about["completion_tokens"]
                    tokens = _last_tokens(about, count, order) if count else []
                    reason = about["finish_reason"] or {}
                    # It reports a request that it refuses as an abort too.
                    ending = reason.get("message" if reason.get("status_code") else "type")
                    yield tokens, ending, about.get("cached_tokens", 0)
        finally:
            self._requests.remove(name)

    async def abort(self, names: list[str]) -> None:
        """Returns once they have ended. It asks again, as one may not have reached a rank yet."""
        while left := self._requests.intersection(names):
            is_all = left == self._requests  # each abort by name searches every request
            for id in [""] if is_all else map(_id_of, left):
                self._manager._dispatch_to_scheduler(AbortReq(rid=id, abort_all=is_all))
            await self._is_idle()  # which is answered after the pass that is under way
            await asyncio.sleep(_POLL_S)

    async def drain(self) -> None:
        """Waits until the ranks have finished with the requests that were ended."""
        while not await self._is_idle():
            self._manager.abort_request(abort_all=True)
            await asyncio.sleep(_POLL_S)

    async def _is_idle(self) -> bool:
        return all(await self.on_ranks("is_idle", pickle.dumps(())))

    async def on_ranks(self, method: str, pickled_args: bytes) -> list[Any]:
        def call() -> str:
            request = RpcReqInput(method=method, parameters={"args": pickled_args.hex()})
            sock_send(self._engine.send_to_rpc, request)
            return sock_recv(self._engine.send_to_rpc).message

        answer = await asyncio.get_running_loop().run_in_executor(self._rank_calls, call)
        results, failures = zip(*pickle.loads(bytes.fromhex(answer)), strict=True)
        if failure := next(filter(None, failures), None):
            raise RuntimeError(f"a rank failed in {method}:\n{failure}")
        return list(results)

    def shut_down(self) -> None:
        if hasattr(self, "_engine"):
            self._engine.shutdown()


def serve(descriptor: int) -> None:
    """Answers calls until the sampler closes this socket, or dies."""
    end = socket.socket(fileno=descriptor)
    end.set_inheritable(False)
    asyncio.run(_serve(end))


async def _serve(end: socket.socket) -> None:
    channel, server = await Channel.over(end), EngineServer()
    calls: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, method: str, args: tuple[Any, ...]) -> None:
        try:
            if inspect.isasyncgen(work := getattr(server, method)(*args)):
                async for part in work:
                    channel.send(number, "part", part)
            else:
                channel.send(number, "part", await work)
            channel.send(number, "done", None)
        except Exception as error:
            # As text, since the sampler's environment cannot unpickle SGLang's own kinds.
            failure = RuntimeError(f"in SGLang's process:\n{traceback.format_exc()}")
            channel.send(number, "error", error if isinstance(error, UserError) else failure)

    while message := await channel.receive():
        number, method, args = message
        if method:
            calls[number] = asyncio.create_task(answer(number, method, args))
            calls[number].add_done_callback(lambda _, number=number: calls.pop(number))  # type: ignore[misc]
        elif number in calls:
            calls[number].cancel()
    server.shut_down()
    os._exit(0)  # a thread may be waiting for a rank


def _last_tokens(
    about: dict[str, Any], count: int, order: Order
) -> list[tuple[int, float, Alternatives]]:
    likeliest = about["output_top_logprobs"][-count:] if order.alternatives else [()] * count
    new = zip(about["output_token_logprobs"][-count:], likeliest, strict=True)
    return [(id, logprob, tuple((i, p) for p, i, _ in best)) for (logprob, id, _), best in new]


def _id_of(name: str) -> str:
    """With a mark at its end, as an abort matches by prefix."""
    return f"{name}."


def _skip_other_models(folder: Path) -> None:
    """Each rank would import all of SGLang's hundreds of model files."""
    names = json.loads((folder / "config.json").read_text()).get("architectures") or ()
    files = set((Path(sglang.__file__).parent / "srt/models").glob("*.py"))
    if own := {f for f in files for name in names if f"class {name}(".encode() in f.read_bytes()}:
        os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(file.stem for file in files - own)
