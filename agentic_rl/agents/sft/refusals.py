"""Columns that change what a row means in another trainer, and that SFT cannot honour."""

from agentic_rl.agents.sft.cells import flag, given
from agentic_rl.core.episode import Message, Task

_UNSUPPORTED = {
    ("video", "videos", "audio", "audios", "objects"): "the model takes only text and images",
    ("input_ids", "completion_mask", "assistant_masks", "loss_mask"): (
        "SFT makes its own tokens, and a reply is left out by its `weight`"
    ),
    ("response_format",): "the model would not see it",
}
_PREFERENCES = ("chosen", "rejected", "rejected_response", "rejected_messages")
_CONTEXT = ("input", "context", "reasoning", "reasoning_content", "thinking")


def refuse_unsupported(row: Task, messages: list[Message]) -> None:
    """Raise for what no form of row can have."""
    for columns, cause in _UNSUPPORTED.items():
        for column in given(row, *columns):
            raise ValueError(f"it has `{column}`, and {cause}; remove the column")
    for column, weight in given(row, "weight", "sample_weight", "loss_scale", "loss").items():
        if str(weight).lower() not in ("1", "1.0", "true"):
            raise ValueError(f"`{column}` is {weight!r:.40}, and SFT weighs all rows alike")
    if (choice := row.get("tool_choice")) and choice != "auto":
        raise ValueError(f"`tool_choice` is {choice!r:.40}, which the model would not see")
    for column, allowed in given(row, "parallel_tool_calls").items():
        if not flag(allowed, column) and any(len(m.get("tool_calls", ())) > 1 for m in messages):
            raise ValueError(f"`{column}` is false, and a reply has several calls")


def refuse_other_objectives(row: Task) -> None:
    """Raise if the row is for preference training, where its reply may be one to avoid."""
    for column in given(row, *_PREFERENCES):
        raise ValueError(
            f"`{column}` is for preference training. Remove the column, or name the reply to learn "
            "in sft.completion"
        )
    for column, label in given(row, "label", "kto_tag").items():
        if str(label).lower() in ("false", "0", "0.0"):
            raise ValueError(
                f"`{column}` is {label}, which marks a reply to avoid; remove the row or the column"
            )


def refuse_unread_context(row: Task, messages: list[Message]) -> None:
    """Raise if a question and reply leave out a column that seems to belong to them."""
    text = "\n".join(f"{m.get('reasoning_content', '')}\n{m['content']}" for m in messages)
    for column, value in given(row, *_CONTEXT).items():
        if isinstance(value, str) and value.strip() not in text:
            raise ValueError(
                f"`{column}` would not reach the model. Name it in sft.prompt or sft.completion, "
                "or remove the column"
            )
