"""The conformance test, on the user's own chat template."""

from collections.abc import Callable

from agentic_rl.agents.conformance import try_conversation
from agentic_rl.agents.policy import Policy

_THINKING = {
    True: "Its thoughts are kept apart from its answers.",
    False: "Its thinking is turned off.",
    None: "It knows no thoughts.",
}


async def check_template(policy: Policy, warn: Callable[[str], None]) -> None:
    found = await try_conversation(policy)
    print(
        f"The chat template passed a conversation of three turns, with tool format "
        f"{found.tool_format}. {_THINKING[found.thinks]}"
    )
    if found.rows > 1:
        warn(
            f"the chat template rewrites earlier turns, so those three were trained in "
            f"{found.rows} rows. That is correct, but slower"
        )
    if not found.encodes_alike:
        warn(
            "the tokenizer gives a later turn other ids when it is appended than within the whole "
            "chat. Training is exact, but a server that re-encodes chats will see other ids"
        )
