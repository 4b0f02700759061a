"""Self-play on a game of Nim: players take 1 to 3 stones in turn, and the last stone wins."""

import random

from agentic_rl import Chat

ROLES = ("first", "second")
RULES = "Two players take 1, 2 or 3 stones in turn. Whoever takes the last stone wins."


def legal(stones: int) -> list[int]:
    return [taken for taken in (1, 2, 3) if taken <= stones]


async def move(chat: Chat, role: str, stones: int) -> int:
    """The schema leaves only legal moves, so what the model gains is skill."""
    messages = [
        {"role": "system", "content": RULES},
        {"role": "user", "content": f"How many do you take? Stones left: {stones}"},
    ]
    reply = await chat.complete(messages, role=role, schema={"enum": legal(stones)})
    # `agentic_rl check` tries a scripted model, which ignores the schema.
    return int(reply.text) if reply.text.isdigit() else 1


async def play(task: dict, chat: Chat) -> float | dict[str, int]:
    """Self-play's own rewards show no progress, so an evaluation is against a random player."""
    random_seat = 1 - task["seat"] if chat.evaluating else None
    chance, stones, seat = random.Random(task.get("seed")), task["stones"], 1
    while stones > 0:
        seat = 1 - seat
        if seat == random_seat:
            stones -= chance.choice(legal(stones))
        else:
            stones -= await move(chat, ROLES[seat], stones)
    if chat.evaluating:
        return float(seat != random_seat)
    return {ROLES[seat]: 1, ROLES[1 - seat]: -1}
