"""The usual loops of an agent: calling tools, and playing a game."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.dialogue import Reply
from agentic_rl.agents.outcome import checked_reward
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.tools.tool import Tool, ToolError, as_tool, call_off_loop


@dataclass
class ToolRun:
    messages: list[Message]  # the whole conversation
    reply: Reply  # the last one; it has tool calls only if the turns ran out
    calls: int = 0
    errors: int = 0  # calls that were answered with one

    @property
    def answer(self) -> str | None:
        """The final text, or None if the model was cut off or was still calling tools."""
        is_final = self.reply.finish_reason == "stop" and not self.reply.tool_calls
        return self.reply.text if is_final else None


async def use_tools(
    chat: Chat,
    messages: Sequence[Message],
    tools: Sequence[Tool | Callable[..., Any]],
    *,
    max_turns: int = 8,
    max_calls: int | None = None,
) -> ToolRun:
    """Let the model call tools until it answers, or its turns run out.

    A malformed call or a `ToolError` goes back to the model. Any other error is raised.
    """
    by_name = {tool.name: tool for tool in map(as_tool, tools)}
    if len(by_name) < len(tools):
        raise ValueError(f"two tools have the same name, among {', '.join(by_name)}")
    if max_turns < 1:
        raise ValueError(f"max_turns must be at least 1, not {max_turns}")
    run = ToolRun(list(messages), Reply("", "length"))
    for turns_left in reversed(range(max_turns)):
        run.reply = await chat.complete(run.messages, tools=list(by_name.values()))
        run.messages.append(run.reply.message)
        if not run.reply.tool_calls or not turns_left:
            break
        for call in run.reply.tool_calls:  # in order, as one may depend on the last
            run.calls += 1
            is_one_too_many = max_calls is not None and run.calls > max_calls
            try:
                content = await _carry_out(call, by_name, is_one_too_many)
            except ToolError as error:
                run.errors += 1
                content = f"Error: {error}"
            run.messages.append(call.result(content))
    return run


async def _carry_out(call: ToolCall, tools: dict[str, Tool], is_one_too_many: bool) -> str:
    if is_one_too_many:
        raise ToolError("no tool calls are left; give your answer")
    if call.error:
        raise ToolError(call.error)
    return await tools[call.name].run(call.arguments)


@dataclass(frozen=True)
class Move:
    action: Any  # None for the reset
    observation: str
    reward: float = 0.0
    is_over: bool = False


@dataclass(frozen=True)
class Snapshot:
    """A game's state: plain values, unless the environment's own `snapshot` gives others."""

    seed: int | None
    moves: tuple[Move, ...]
    state: Any = None


@dataclass
class Game:
    """One play of an environment.

    `env` has `reset(seed=)` and `step(action)`, blocking or async. An episode needs its own.
    """

    env: Any
    seed: int | None = 0
    moves: list[Move] = field(default_factory=list, init=False)
    info: dict[str, Any] = field(default_factory=dict, init=False)  # the latest

    @property
    def reward(self) -> float:
        return sum(move.reward for move in self.moves)

    async def reset(self) -> Move:
        observation, self.info = await call_off_loop(self.env.reset, seed=self.seed)
        self.moves = [Move(None, str(observation))]
        return self.moves[0]

    async def step(self, action: Any) -> Move:
        observation, reward, ended, cut, self.info = await call_off_loop(self.env.step, action)
        self.moves.append(Move(action, str(observation), float(reward), bool(ended or cut)))
        return self.moves[-1]

    async def snapshot(self) -> Snapshot:
        state = await call_off_loop(self.env.snapshot) if hasattr(self.env, "snapshot") else None
        return Snapshot(self.seed, tuple(self.moves), state)

    async def restore(self, snapshot: Snapshot) -> None:
        """Go back to a snapshot, by the environment's own `restore` or by replaying its moves."""
        self.seed = snapshot.seed
        if hasattr(self.env, "snapshot"):
            await call_off_loop(self.env.restore, snapshot.state)
            self.moves, self.info = list(snapshot.moves), {}
            return
        self.moves = []
        for number, move in enumerate(snapshot.moves):
            if await (self.step(move.action) if number else self.reset()) != move:
                raise RuntimeError(
                    f"the environment answered move {number} differently this time; make it "
                    "follow its seed, or give it snapshot() and restore(state)"
                )


async def play(
    chat: Chat,
    game: Game,
    opening: Sequence[Message] = (),
    *,
    max_turns: int = 50,
    action: Callable[[str], Any] = str.strip,
) -> float:
    """Let the model play the game, and return the reward that it earned.

    Observations are the user's messages, and `action` reads each answer. A game that is under way,
    such as a restored one, goes on from its last observation.
    """
    if not game.moves:
        await game.reset()
    return await play_on(chat, game, list(opening), max_turns, action)


async def play_on(
    chat: Chat, game: Game, messages: list[Message], turns: int, action: Callable[[str], Any]
) -> float:
    """As `play`, for a game that has been reset. The turns are appended to `messages`."""
    before = game.reward
    for _ in range(turns):
        if game.moves[-1].is_over:
            break
        messages.append({"role": "user", "content": game.moves[-1].observation})
        reply = await chat.complete(messages)
        if not reply.raw_text and reply.finish_reason == "length":  # the context is full
            break
        messages.append(reply.message)
        move = await game.step(action(reply.text))
        # Not `chat.credit`, as the environment may have called another role since the reply.
        chat._dialogue.recording.credit(checked_reward(move.reward))
    return game.reward - before
