"""Whether the chat template lets a conversation grow token by token."""

from collections.abc import Callable

from jinja2 import TemplateError

from agentic_rl.agents.text import TextCodec
from agentic_rl.core.errors import UserError

_QUESTION = {"role": "user", "content": "What is 2 + 2?"}
_REPLY = {"role": "assistant", "content": "It is 4."}
_FOLLOW_UP = {"role": "user", "content": "And 3 + 3?"}


def check_template(codec: TextCodec, warn: Callable[[str], None]) -> None:
    try:
        first = codec.render([_QUESTION], None)
        whole = codec.render([_QUESTION, _REPLY, _FOLLOW_UP], None)
    except TemplateError as error:
        raise UserError(f"the model's chat template fails on a plain chat: {error}") from error
    for message in (_QUESTION, _REPLY, _FOLLOW_UP):
        if message["content"] not in whole:
            raise UserError(f"the model's chat template leaves out a {message['role']} message")
    endings = (first + _REPLY["content"] + codec.decode([end]) for end in codec.ends)
    if (start := next(filter(whole.startswith, endings), None)) is None:
        warn(
            "the chat template rewrites earlier turns, so each turn of an episode is trained in a "
            "row of its own. That is correct, but slower"
        )
        return
    appended = codec.encode(start, continues=False) + codec.encode(
        whole[len(start) :], continues=True
    )
    if appended != codec.encode(whole, continues=False):
        warn(
            "the tokenizer gives a later turn other ids when it is appended than within the whole "
            "chat. Training is exact, but a server that re-encodes chats will see other ids"
        )
