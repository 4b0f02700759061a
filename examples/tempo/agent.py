"""A walk along a corridor to a door, as a game that TEMPO trains in segments."""

from agentic_rl import Chat, Game, play_segment

PROMPT = [
    {"role": "system", "content": "Reach the door. Reply left or right."},
    {"role": "user", "content": "The door is 1 step to your left."},
    {"role": "assistant", "content": "left"},
]


class Corridor:
    def __init__(self, door: int) -> None:
        self.door = door

    def reset(self, seed: int | None = None) -> tuple[str, dict]:
        self.place = 0
        return self.view(), {}

    def step(self, reply: str) -> tuple[str, float, bool, bool, dict]:
        self.place += {"left": -1, "right": 1}.get(reply.lower().strip(" ."), 0)
        return self.view(), float(self.place == self.door), self.place == self.door, False, {}

    def view(self) -> str:
        side = "left" if self.door < self.place else "right"
        return f"The door is {abs(self.door - self.place)} steps to your {side}."


async def solve(task: dict, chat: Chat) -> float:
    door, game = task["door"], Game(Corridor(task["door"]))
    route = f"{abs(door)} times {'left' if door < 0 else 'right'}"
    return await play_segment(task, chat, game, PROMPT, knowledge=route, max_turns=abs(door) + 1)
