"""Starting Ray actors and calling them, with errors that read as the user needs them."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NoReturn, Protocol, TypeVar, overload

import ray
from ray.exceptions import ActorUnschedulableError, OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from typing_extensions import TypeVarTuple, Unpack

from agentic_rl.errors import ProcessDiedError, UserError

# Ray's default of 1,000 calls at once would queue `sleep` behind a large batch of samples.
MAX_CALLS = 100_000
DEATH_NOTICE_S = 5.0  # how late Ray may report an actor's death
MOST_DIRECT_CALLS = 16  # a larger group is called through relays, as a call costs 0.25 ms
_WATCH_EVERY_S = 1.0
_Args = TypeVarTuple("_Args")
_Result = TypeVar("_Result")
_Method = Callable[[Any, Unpack[_Args]], _Result]
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class ActorPlacement:
    """Where an actor runs."""

    node_id: str
    environment: dict[str, str]


Call = tuple["Actor", tuple[Any, ...]]  # with its arguments


class Relay(Protocol):
    """Makes one call of many, to the actors of a few neighbouring nodes."""

    async def call_each(self, method: Any, calls: list[Call]) -> list[Any]: ...


@dataclass
class Actor:
    name: str
    handle: Any
    calls: int = 0  # that this process has made
    answers: int = 0  # how many of those have ended
    relay: Relay | None = field(default=None, compare=False, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        """A relay keeps the order of one caller, so another process calls directly."""
        return vars(self) | {"relay": None}

    @classmethod
    def launch(cls, name: str, code: type, place: ActorPlacement, **options: Any) -> "Actor":
        """`code` does its set-up in a method, since Ray hides an error in a constructor."""
        factory: Any = ray.remote(code).options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(place.node_id, soft=False),
            runtime_env={"env_vars": _QUIET | place.environment},
            **{"num_cpus": 0} | options,
        )
        return cls(name, factory.remote())

    @overload
    async def call(
        self, method: _Method[Unpack[_Args], Coroutine[Any, Any, _Result]], *args: Unpack[_Args]
    ) -> _Result: ...

    @overload
    async def call(
        self, method: _Method[Unpack[_Args], _Result], *args: Unpack[_Args]
    ) -> _Result: ...

    async def call(self, method: Any, *args: Any) -> Any:  # type: ignore[misc]
        """Runs a method of the actor's class, as in `actor.call(SamplerActor.wake)`."""
        reference = getattr(self.handle, method.__name__).remote(*args)
        self.calls += 1
        try:
            return await reference
        except RayTaskError as error:
            if isinstance(error.cause, UserError):
                raise error.cause from None
            if _is_out_of_memory(error.cause):
                raise self._out_of_memory(error.cause) from error
            raise
        except OutOfMemoryError as error:
            raise ProcessDiedError(self.name, "the machine ran out of memory") from error
        except (RayActorError, ActorUnschedulableError) as error:
            raise ProcessDiedError(self.name, _exit_reason(error)) from error
        except asyncio.CancelledError:
            # A plain method cannot be interrupted, and its actor takes calls in order. If this one
            # were withdrawn on its way, the actor would wait for it, and drop those after it.
            if inspect.iscoroutinefunction(method) and ray.is_initialized():
                ray.cancel(reference)
            raise
        finally:
            self.answers += 1

    def kill(self) -> None:
        if ray.is_initialized():  # or Ray would start a cluster, with its defaults
            ray.kill(self.handle)

    def _out_of_memory(self, error: BaseException) -> UserError:
        return UserError(
            f"the {self.name} ran out of memory; lower trainer.micro_batch_tokens or "
            f"rollout.max_context_tokens, or find a layout with `agentic_rl plan`. {error}"
        )


def __ray_ready__(actor: object) -> None:
    """Stands for the method of this name, which Ray adds to every actor."""


def _is_out_of_memory(error: BaseException) -> bool:
    import torch  # only now, as a node's actor needs it for nothing else

    return isinstance(error, torch.OutOfMemoryError | MemoryError)


def _exit_reason(error: Exception) -> str:
    """Ray's message has many lines, and only the last gives the cause."""
    reason = str(error).strip().splitlines()[-1].rpartition("exit detail: ")[2]
    if "ray.kill" in reason:
        return "the run ended it"
    return "it crashed or was killed" if "connection error code 2" in reason else reason


async def all_answers(calls: Iterable[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Makes the calls at once, and fails with the first that does."""
    tasks = [asyncio.create_task(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    except RayTaskError:
        # A rank's death can first show as a broken collective on another.
        done, _ = await asyncio.wait(tasks, timeout=DEATH_NOTICE_S)
        for task in done:
            if isinstance(death := task.exception(), ProcessDiedError):
                raise death from None
        raise


@dataclass(frozen=True)
class WorkerGroup:
    """Actors of one kind, which are called together."""

    actors: list[Actor]

    @property
    def is_idle(self) -> bool:
        """Whether all of this process's calls have ended."""
        return all(actor.calls == actor.answers for actor in self.actors)

    async def call(
        self, method: _Method[Unpack[_Args], _Result], *args: Unpack[_Args]
    ) -> list[_Result]:
        return await self.call_each(method, [args] * len(self.actors))

    async def call_each(
        self, method: _Method[Unpack[_Args], _Result], arguments: Iterable[tuple[Unpack[_Args]]]
    ) -> list[_Result]:
        """Calls each actor with arguments of its own."""
        calls = list(zip(self.actors, arguments, strict=True))
        if len(calls) <= MOST_DIRECT_CALLS or not all(actor.relay for actor in self.actors):
            return await all_answers(actor.call(method, *args) for actor, args in calls)
        by_relay = groupby(calls, lambda call: call[0].relay)
        relayed = (relay.call_each(method, list(some)) for relay, some in by_relay if relay)
        return [answer for some in await all_answers(relayed) for answer in some]

    def put(self, value: Any) -> Any:
        """Stands for the value as an argument, which is then serialized once for all its actors."""
        return ray.put(value)

    async def watch(self) -> NoReturn:
        """Ends only by raising, when one of them has died."""
        while True:
            await asyncio.sleep(_WATCH_EVERY_S)
            await self.call(__ray_ready__)

    def kill(self) -> None:
        for actor in self.actors:
            actor.kill()
