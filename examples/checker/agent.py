"""A solver answers a sum, and a checker says whether to accept the answer."""

import re

from agentic_rl import Chat

VERDICT = {"enum": ["yes", "no"]}


async def solve(task: dict, chat: Chat) -> dict[str, float]:
    question = {"role": "user", "content": f"{task['question']} Answer with the number."}
    answer = await chat.complete([question], role="solver")
    is_right = re.findall(r"-?\d+", answer.text)[-1:] == [task["answer"]]

    asked = f"Question: {task['question']}\nAnswer: {answer.text}\nIs the answer right?"
    verdict = await chat.complete(
        [{"role": "user", "content": asked}], role="checker", schema=VERDICT
    )
    accepts = "yes" in verdict.text
    chat.log(accepted=accepts, wrong_but_accepted=accepts and not is_right)
    return {"solver": float(is_right), "checker": float(accepts == is_right)}
