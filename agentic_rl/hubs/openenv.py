"""An OpenEnv server, whether it runs elsewhere or is started here. A task is a seed."""

import json
import re
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.dialogue import Reply
from agentic_rl.core.episode import Message, Task
from agentic_rl.core.tool_call import ToolCall, ToolSchema, tool_schema
from agentic_rl.errors import UserError
from agentic_rl.hubs.environment import Environment, KeyedTasks
from agentic_rl.hubs.openenv_client import Client, Connection, InvalidActionError
from agentic_rl.hubs.program import HubError
from agentic_rl.rewards.answers import after_thought

_TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")  # the titles of their schemas
_TOOL_OUTAGES = ("timeout", "transport_error")
# FastMCP's words for an exception that a tool did not mean.
_TOOL_CRASH = ("Error calling tool", "Rate limited by upstream", "Upstream request timed out")
_FENCED = re.compile(r"```(?:json)?(.*?)```", re.DOTALL)


class OpenEnv(Environment):
    _client: Client | None = None

    async def open(self) -> None:
        if "seed" in self.config.options:
            raise UserError("hub.options: each task has its own seed; set hub.seed instead")
        try:
            self._schema = await (await self._reach()).action_schema()
        except HubError as error:
            raise UserError(f"hub.env: {error}") from error

    async def _reach(self) -> Client:
        url, timeout_s = str(self.config.env), self.config.timeout_s
        path = None if url.startswith(("http://", "https://")) else await self.program.start()
        if not self._client or self._client.socket_path != path:
            old, self._client = self._client, Client("http://app" if path else url, timeout_s, path)
            if old:
                await old.close()
        return self._client

    async def close(self) -> None:
        if self._client:
            await self._client.close()
        await super().close()

    async def tasks(self) -> KeyedTasks:
        async with (await self._reach()).connection() as connection:

            async def start(seed: int) -> str:
                return _shown(await connection.reset(**self.config.options, seed=seed))

            async for keyed in self.seeded_tasks(start):
                yield keyed

    async def solve(self, task: Task, chat: Chat) -> float:
        async with (await self._reach()).connection() as connection:
            play = _Play(connection, chat, self.config.invalid_reward)
            start = await connection.reset(**self.config.options, seed=task["seed"])
            form = _Form(self._schema)
            tools = await _tools(connection) if self._schema.get("title") in _TOOL_ACTIONS else []
            messages = [*self.opening("" if tools else form.instruction), _said(_shown(start))]
            for _ in range(0 if start["done"] else self.config.max_turns):
                reply = await chat.complete(messages, tools=tools)
                if not reply.raw_text and reply.finish_reason == "length":  # the context is full
                    break
                answers = await (play.call(reply) if tools else play.act(reply, form))
                if play.is_over or not answers:
                    break
                messages += [reply.message, *answers]
        chat.log(unfinished=not play.is_over, invalid_actions=play.invalid_actions)
        return play.reward


class _Form:
    """How a reply becomes an action: as the text of its only field, or else as JSON."""

    def __init__(self, schema: dict[str, Any]) -> None:
        fields = {k: v for k, v in schema.get("properties", {}).items() if k != "metadata"}
        only, *others = schema.get("required") or list(fields) or [""]
        is_text = not others and fields.get(only, {}).get("type") == "string"
        self._field = only if is_text and "enum" not in fields[only] else None
        shown = json.dumps(schema | {"properties": fields}, ensure_ascii=False)
        usual = f"Answer each observation with one action: a JSON object of this schema.\n{shown}"
        self.instruction = "" if self._field else usual

    def action(self, text: str) -> dict[str, Any]:
        if self._field:
            return {self._field: text}
        try:
            action = json.loads((_FENCED.findall(text) or [text])[-1])
            json.dumps(action, allow_nan=False, ensure_ascii=False).encode()  # as a server would
        except (ValueError, RecursionError) as error:
            raise InvalidActionError(f"it is not JSON: {error}") from error
        if not isinstance(action, dict):
            raise InvalidActionError("it is not a JSON object")
        return action


class _Play:
    """One episode's steps, and the sum of their rewards."""

    def __init__(self, connection: Connection, chat: Chat, invalid_reward: float) -> None:
        self._connection, self._chat, self._invalid_reward = connection, chat, invalid_reward
        self.reward, self.is_over, self.invalid_actions = 0.0, False, 0

    async def act(self, reply: Reply, form: _Form) -> list[Message]:
        try:
            return [_said(_shown(await self._step(form.action(after_thought(reply.text).strip()))))]
        except InvalidActionError as error:
            return [_said(self._refuse(f"the action is invalid: {error}"))]

    async def call(self, reply: Reply) -> list[Message]:
        """Returns the calls' results. A reply without a call ends the episode."""
        return [
            call.result(await self._call(call)) for call in reply.tool_calls if not self.is_over
        ]

    async def _call(self, call: ToolCall) -> str:
        if call.error:
            return self._refuse(call.error)
        action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        observation = (outcome := await self._step(action))["observation"]
        if error := observation.get("error"):
            if error["error_type"] in _TOOL_OUTAGES or error["message"].startswith(_TOOL_CRASH):
                raise HubError(f"the server's tool {call.name} failed: {error['message']}")
            return self._refuse(error["message"])
        result = observation.get("result")
        if isinstance(result, dict) and isinstance(blocks := result.get("content"), list):
            return "\n".join(b.get("text", f"[{b['type']}, which cannot be shown]") for b in blocks)
        return _as_text(result) if "result" in observation else _shown(outcome)

    async def _step(self, action: dict[str, Any]) -> dict[str, Any]:
        outcome = await self._connection.step(action)
        self._earn(float(outcome["reward"] or 0))
        self.is_over = outcome["done"]
        return outcome

    def _refuse(self, problem: str) -> str:
        self.invalid_actions += 1
        self._earn(self._invalid_reward)
        return f"Error: {problem}"

    def _earn(self, reward: float) -> None:
        self.reward += reward
        self._chat.credit(reward)


async def _tools(connection: Connection) -> list[ToolSchema]:
    observation = (await connection.step({"type": "list_tools"}))["observation"]
    if not (tools := observation.get("tools")):
        raise HubError(f"the server takes tool calls, but lists no tool: {observation!r:.300}")
    return [tool_schema(t["name"], t["description"], t["input_schema"]) for t in tools]


def _shown(outcome: dict[str, Any]) -> str:
    """The observation without its metadata, which may hold the answer, unless that is all of it."""
    fields = dict(outcome["observation"])
    metadata = fields.pop("metadata", None)
    fields = fields or metadata or {}
    return _as_text(next(iter(fields.values())) if len(fields) == 1 else fields)


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _said(text: str) -> Message:
    return {"role": "user", "content": text}
