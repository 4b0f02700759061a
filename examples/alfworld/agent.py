"""ALFWorld (arXiv 2010.03768), or any other TextWorld game: win with commands that it admits."""

import asyncio
import threading
import warnings
from pathlib import Path

import textworld

from agentic_rl import Chat, Game, play

PENALTY = 0.1
PROMPT = [
    {"role": "system", "content": "Play the game. Reply with one of the commands."},
    {
        "role": "user",
        "content": "Goal: Please pick up the pen from the desk.\n"
        "Commands: examine pen, look, take pen from desk",
    },
    {"role": "assistant", "content": "take pen from desk"},
    {
        "role": "user",
        "content": "Goal: Your task is to open the door.\n"
        "Commands: drop cup, look, open door, take key",
    },
    {"role": "assistant", "content": "open door"},
]
TURN = threading.Lock()  # TextWorld's parsers are shared, and not safe for threads
warnings.filterwarnings("ignore", "Game .* is not fully supported")  # TextWorld keeps the score


class TextGame:
    """Gymnasium's interface. A command that is not admitted costs a turn and a penalty."""

    def __init__(self, file: Path) -> None:
        wanted = textworld.EnvInfos(won=True, objective=True, admissible_commands=True)
        self.is_alfworld = file.suffix == ".tw-pddl"
        wrappers = []
        if self.is_alfworld:
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler

            wrappers = [AlfredDemangler()]
        with TURN:
            self.env = textworld.start(str(file), wanted, wrappers)

    def reset(self, seed: int | None = None) -> tuple[str, dict]:
        with TURN:
            self.state = self.env.reset()
        goal = self.state.feedback if self.is_alfworld else f"Goal: {self.state.objective}"
        return self.observation(goal), {"won": False}

    def step(self, command: str) -> tuple[str, float, bool, bool, dict]:
        if command not in self.commands():
            refusal = self.observation("That is not a command.")
            return refusal, -PENALTY, False, False, {"won": False}
        with TURN:
            self.state, _, is_over = self.env.step(command)
        won, said = bool(self.state.won), self.state.feedback.partition("\n>")[0]
        return self.observation(said), float(won), is_over, False, {"won": won}

    def commands(self) -> list[str]:
        return [command.lower() for command in self.state.admissible_commands]

    def observation(self, text: str) -> str:
        return f"{' '.join(text.split())}\nCommands: {', '.join(self.commands())}"


async def solve(task: dict, chat: Chat, max_turns: int = 50) -> dict[str, float]:
    env = await asyncio.to_thread(TextGame, Path(task["game"]))
    try:
        game = Game(env)
        reward = await play(chat, game, PROMPT, max_turns=max_turns, action=last_line)
    finally:
        env.env.close()
    return {"won": game.info["won"], "penalty": reward - game.info["won"]}


async def solve_briefly(task: dict, chat: Chat) -> dict[str, float]:
    return await solve(task, chat, max_turns=3)


def last_line(reply: str) -> str:
    return reply.strip().rpartition("\n")[2].strip(" .>").lower()
