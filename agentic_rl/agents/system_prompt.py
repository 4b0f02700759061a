"""Adding our own instructions to an agent's conversation."""

from agentic_rl.core.episode import Message


def with_system_text(messages: list[Message], text: str) -> list[Message]:
    """`text` ends the system message, or else is the whole of a new one."""
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *messages]
    if isinstance(first["content"], list):
        return [first | {"content": [*first["content"], {"type": "text", "text": text}]}, *rest]
    return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
