"""Running a verifiers environment's episodes, with the policy's role played at the gateway."""

import asyncio
import copy
import faulthandler
import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from agentic_rl.hubs.programs.serving import (
    MAX_LINE_BYTES,
    Host,
    RefusedError,
    encoded,
    failure,
    seed_globals,
)

if not version("verifiers").startswith("0.4."):  # its internals are used, and they change
    raise RefusedError(f"verifiers 0.4 is needed, and hub.python has {version('verifiers')}")

from pydantic import ValidationError
from verifiers.v1.clients import EvalClientConfig, ModelContext
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.interception.server import InterceptionServer
from verifiers.v1.runtimes import SubprocessConfig
from verifiers.v1.utils.loaders import load_environment, load_harness, resolve_env_config

from agentic_rl.hubs.programs.verifiers_chat import chat_harness

_EPISODE_KEY = "x-agentic-rl-key"
_LABELS = {"idx", "id", "name"}  # rows that differ only in these are one task
_own_client = InterceptionServer._client


def serve(host: Host) -> None:
    os.environ.setdefault("VF_RUN_ID", uuid.uuid4().hex)
    InterceptionServer._client = _client
    seed_globals(host.config["seed"])
    asyncio.run(_Server(host).run())


def _client(server: Any, config: Any) -> Any:
    """verifiers keeps a client open for each key that it meets, and every episode has a new one."""
    if not (key := config.headers.get(_EPISODE_KEY)):
        return _own_client(server, config)
    client = copy.copy(_own_client(server, config.model_copy(update={"headers": {}})))
    client.api_key = key
    return client


def _load(keys: dict[str, Any]) -> tuple[Any, str]:
    """Returns the environment, and the role that the policy plays."""
    given = keys["options"]
    try:
        config = resolve_env_config(
            given | {"taskset": given.get("taskset", {}) | {"id": keys["env"]}}
        )
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
        raise RefusedError(f"hub.options: {'; '.join(problems)}") from error
    except ModuleNotFoundError as error:
        raise RefusedError(
            f"{error.__cause__ or error}. Install it for hub.python, or set hub.folder"
        ) from error
    roles = agent_config_fields(config)
    if len(ours := [name for name, role in roles.items() if not role.client]) != 1:
        raise RefusedError(
            f"the policy plays exactly one of its roles ({', '.join(roles)}); give each of the "
            "others a `client` and a `model` in hub.options"
        )
    harnesses = config.agent_harnesses()
    local = {
        name: _made_local(name, role, harnesses[name], keys["max_turns"])
        for name, role in roles.items()
    }
    return load_environment(config.model_copy(update=local)), ours[0]


def _made_local(name: str, role: Any, harness: Any, max_turns: int) -> Any:
    """By default, verifiers gives the model a shell in a sandbox that it rents from Prime."""
    update = {"max_turns": role.max_turns or max_turns, "harness": harness}
    if "runtime" not in role.model_fields_set:
        update["runtime"] = SubprocessConfig()
        if harness.id == "null" or (harness.id == "bash" and not role.harness):
            update["harness"] = chat_harness(harness)
        elif load_harness(harness).EXECUTES_CODE:
            raise RefusedError(
                f"the harness {harness.id} runs the model's code, so say where: set "
                f"hub.options.{name}.runtime.type to docker, or to subprocess for no sandbox"
            )
    elif harness.id == "null" and isinstance(role.runtime, SubprocessConfig):
        update["harness"] = chat_harness(harness)
    return role.model_copy(update=update)


class _Server:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._env, self._role = _load(host.config)
        self._sessions: set[asyncio.Task[Any]] = set()
        self._watch: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        host, ended = self._host, asyncio.Event()
        asyncio.get_running_loop().add_reader(host.control, ended.set)
        server = await asyncio.start_unix_server(
            self._connected, sock=host.listener, limit=MAX_LINE_BYTES, backlog=4096
        )
        async with self._env.serving():
            host.ready(is_endless=not self._env.taskset.bounded)
            await ended.wait()
            asyncio.get_running_loop().remove_reader(host.control)
            server.close()
            for session in self._sessions:
                session.cancel()
            await asyncio.gather(*self._sessions, return_exceptions=True)

    def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._sessions.add(session := asyncio.create_task(self._answer_all(reader, writer)))
        session.add_done_callback(self._sessions.discard)

    async def _answer_all(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """A caller asks one thing at a time, so an end of input means that it has given up."""
        tasks, work = self._tasks(), None
        try:
            with suppress(ConnectionError):
                while line := await reader.readline():
                    work = asyncio.create_task(self._answer(json.loads(line), tasks, writer))
        finally:
            writer.close()
            if work and work.cancel():
                await asyncio.wait([work])  # for its sandbox to be removed

    async def _answer(
        self, request: dict[str, Any], tasks: Iterator[Any], writer: asyncio.StreamWriter
    ) -> None:
        try:
            is_run = request["method"] == "run"
            result = await self._episode(**request["arguments"]) if is_run else next(tasks, None)
            writer.write(encoded({"result": result}))
        except Exception as error:
            writer.write(encoded(failure(error)))

    def _tasks(self) -> Iterator[dict[str, Any]]:
        taskset, seed = self._env.taskset, self._host.config["seed"]
        seed_globals(seed)
        for task in taskset.shuffle(seed) if taskset.bounded else taskset:
            data = task.data.model_dump(mode="json")
            content = json.dumps({k: data[k] for k in data.keys() - _LABELS}, sort_keys=True)
            yield {"key": hashlib.sha256(content.encode()).hexdigest(), "task": data}

    def _exit_if_blocked(self) -> None:
        """One grader that hangs would hold up all later episodes, so the process is replaced."""
        limit_s = self._host.config["timeout_s"]
        faulthandler.dump_traceback_later(limit_s, exit=True)
        self._watch = asyncio.get_running_loop().call_later(limit_s / 10, self._exit_if_blocked)

    async def _episode(self, task: dict[str, Any], url: str, key: str) -> dict[str, Any]:
        if not self._watch:  # not before, as loading tasks may rightly block
            self._exit_if_blocked()
        env, kind = self._env, self._env.taskset.task_type()
        own = kind(kind.data_type().model_validate(task), env.config.taskset.task)
        client = EvalClientConfig(base_url=url, api_key_var="", headers={_EPISODE_KEY: key})
        started: list[Any] = []
        [slot] = env.slots(own)
        episode = await env.run_slot(slot, ModelContext("policy", client), on_trace=started.append)
        _require_finished(episode)
        ours = [trace for trace in started if trace.agent.name == self._role]
        if len(ours) != 1 or not ours[0].agent.trainable:
            raise RefusedError(
                f"the policy's role, {self._role}, must be trainable and run once in an episode, "
                f"without retries, as all its calls get one reward; it ran {len(ours)} time(s)"
            )
        return _outcome(ours[0])


def _require_finished(episode: Any) -> None:
    errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
    if not episode.ok:
        raise RefusedError("\n".join(e.traceback or f"{e.type}: {e.message}" for e in errors))
    if late := [trace for trace in episode.traces if trace.is_timeout]:
        raise RefusedError(f"the episode ran out of time ({late[0].stop_condition})")


def _outcome(trace: Any) -> dict[str, Any]:
    if not trace.rewards or None in trace.rewards.values():
        raise RefusedError(f"the environment left a reward unset: {trace.rewards}")
    figures = trace.metrics | {name: reward.score for name, reward in trace.rewards.items()}
    metrics = {k: v for k, v in figures.items() if v is not None and math.isfinite(v)}
    return {"reward": trace.reward, "metrics": metrics}
