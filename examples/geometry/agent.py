"""A picture, a question and four options. The reward is 1 for the right letter."""

import re

from PIL import Image, ImageDraw

from agentic_rl import Chat

LETTERS = "ABCD"


async def solve(task: dict, chat: Chat) -> float:
    """A row is GeoQA's."""
    ask = "Reason step by step, and end with the letter in \\boxed{}."
    text = await reply_to(chat, task["image"], task["subject"], task["choices"], ask)
    return float(re.findall(r"\\boxed\{\s*([A-D])\s*\}", text)[-1:] == [LETTERS[task["label"]]])


async def solve_drawn(task: dict, chat: Chat) -> float:
    """A row describes a regular polygon, which only the picture shows."""
    image = Image.new("RGBA", (256, 256))
    circle, turn = (128, 128, task["radius"]), task["turn"]
    ImageDraw.Draw(image).regular_polygon(circle, task["sides"], turn, task["colour"], "black")
    question, ask = "Which shape is this?", "Answer with the letter."
    text = await reply_to(chat, image, question, task["choices"], ask)
    return float(re.findall(r"\b[A-D]\b", text)[-1:] == [LETTERS[task["label"]]])


async def reply_to(chat: Chat, image: object, question: str, choices: list, ask: str) -> str:
    options = (f"{letter}. {choice}" for letter, choice in zip(LETTERS, choices, strict=True))
    text = "\n".join([question, *options, ask])
    content = [{"type": "image", "image": image}, {"type": "text", "text": text}]
    return (await chat.complete([{"role": "user", "content": content}])).text
