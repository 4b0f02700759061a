"""AgentSDK's `MemorySummary`: a conversation that is summarised when it grows too long."""

import copy
import re
import threading
from functools import cache
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator
from transformers import AutoTokenizer

from agentic_rl.core.episode import Message

_INSTRUCTION = (
    "Rewrite the notes that follow as one summary of at most {max_summary_length} tokens. An agent "
    "will go on with its task from your summary alone, so keep every name, number, source and "
    "finding that it may need, and say what is still open. Add nothing of your own."
)
_SUMMARY_HEADING = "\n\nSummary of the conversation so far:\n"
_THOUGHT = re.compile(r"<think>.*?</think>", re.DOTALL)
_TOKENS_AROUND_A_MESSAGE = 4
_CHARACTERS_A_TOKEN = 4  # the estimate where there is no tokenizer
_LOADING = threading.Lock()  # a plugin's threads all ask at once


class MemoryConfig(BaseModel):
    """How a `MemorySummary` shortens its conversation. Lengths are in tokens."""

    model_config = ConfigDict(extra="forbid", validate_assignment=True)

    simplify_thinking: bool = False
    use_summary: bool = False
    max_summary_length: int = Field(default=1024, gt=0)
    max_prompt_length: int = Field(default=8192, gt=0)
    before_raw_message: int = Field(default=0, ge=0)  # how many first messages stay as they are
    end_raw_message: int = Field(default=0, le=0)  # the same for the last ones, negated
    summary_system_prompt: str = _INSTRUCTION
    oai_client: Any = None  # an `openai.OpenAI`, which writes the summaries
    oai_model_name: str = "qwen2.5-7b-instruct"
    train_model_tokenizer_path: str = ""

    @model_validator(mode="after")
    def _check(self) -> "MemoryConfig":
        if self.max_summary_length >= self.max_prompt_length:
            raise ValueError("max_summary_length must be less than max_prompt_length")
        return self

    def update(self, config: "dict[str, Any] | MemoryConfig | None" = None) -> None:
        """Set these fields together, so that only the result has to be valid."""
        given = {name.replace("-", "_"): value for name, value in dict(config or {}).items()}
        vars(self).update(MemoryConfig(**dict(self) | given))


class MemorySummary:
    """A conversation whose prompt has a summary in place of its older messages."""

    def __init__(self, config: dict[str, Any] | MemoryConfig | None = None) -> None:
        self.config = MemoryConfig()
        self.update_config(config)
        self.clear_memory()

    def __len__(self) -> int:
        return len(self.messages)

    def update_config(self, config: dict[str, Any] | MemoryConfig | None = None) -> None:
        self.config.update(config)
        self._lengths: dict[str, int] = {}  # of messages' texts, by the config's tokenizer

    def clear_memory(self, role: str | None = None, content: str | None = None) -> None:
        """Forget everything. With a `role`, the conversation begins again with that message."""
        self.messages: list[Message] = [{"role": role, "content": content or ""}] if role else []
        self._summary, self._summarised = "", 0  # it stands for the messages before that index

    def add_message(
        self, message: Message | list[Message], *, insert_id: int | None = None, **_: Any
    ) -> None:
        added = message if isinstance(message, list) else [message]
        if not all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in added):
            raise ValueError(f"a message needs a role and a content, unlike {message!r:.80}")
        place = len(self.messages) if insert_id is None else insert_id
        self.messages[place:place] = added
        if place < self._summarised:  # the summary lacks them, so it is written again
            self._summary, self._summarised = "", 0

    def get_messages(self) -> list[Message]:
        return copy.deepcopy(self.messages)

    def get_window_messages(self, limit_size: int = -1) -> list[Message]:
        """The role and content of that many last messages, or of all if it is negative."""
        start = 0 if limit_size < 0 else max(0, len(self) - limit_size)
        return [{"role": m["role"], "content": m["content"]} for m in self.messages[start:]]

    def get_total_length(self, messages: list[Message] | None = None) -> int:
        texts = [m["content"] for m in (self.messages if messages is None else messages)]
        self._lengths |= {text: self._length(text) for text in texts if text not in self._lengths}
        return sum(self._lengths[text] + _TOKENS_AROUND_A_MESSAGE for text in texts)

    def get_prompt_messages(self, config: dict[str, Any] | None = None) -> list[Message]:
        """The conversation for the model, which begins with a system message.

        An error of the summarising model is raised, as the episode would be graded without it.
        """
        if config is not None:
            self.update_config(config)
        keys = self.config
        if keys.use_summary and self.get_total_length(self._prompt()) > keys.max_prompt_length:
            self._summarise()
        return self._prompt()

    def _parts(self) -> tuple[list[Message], list[Message], list[Message]]:
        """The first messages, those that may be shortened and are not yet summarised, the last."""
        messages, keys = self.get_window_messages(), self.config
        has_system = bool(messages) and messages[0]["role"] == "system"
        first = max(keys.before_raw_message, has_system)
        start = max(first, self._summarised)
        stop = max(start, len(messages) + keys.end_raw_message)
        return messages[:first], messages[start:stop], messages[stop:]

    def _prompt(self) -> list[Message]:
        first, middle, last = self._parts()
        for message in middle if self.config.simplify_thinking else ():
            if message["role"] == "assistant":
                message["content"] = _THOUGHT.sub("<think>...</think>", message["content"])
        prompt = [*first, *middle, *last]
        if prompt and prompt[0]["role"] != "system":
            prompt.insert(0, {"role": "system", "content": ""})
        if self._summary:
            prompt = prompt or [{"role": "system", "content": ""}]
            prompt[0]["content"] += _SUMMARY_HEADING + self._summary
        return prompt

    def _summarise(self) -> None:
        """Fold the middle messages into the summary, as much at a time as a prompt may hold."""
        keys, (_, middle, last) = self.config, self._parts()
        if not middle:
            return
        if keys.oai_client is None:
            raise ValueError("use_summary needs an oai_client")
        limit = str(keys.max_summary_length)
        instruction = keys.summary_system_prompt.replace("{max_summary_length}", limit)
        room = keys.max_prompt_length - keys.max_summary_length - self._length(instruction)
        text, summary = "\n\n".join(f"{m['role']}: {m['content']}" for m in middle), self._summary
        size = max(1, len(text) * max(room, keys.max_summary_length) // self._length(text))
        for start in range(0, len(text), size):
            notes = f"{summary}\n\n{text[start : start + size]}".strip()
            response = keys.oai_client.chat.completions.create(
                model=keys.oai_model_name,
                messages=[
                    {"role": "system", "content": instruction},
                    {"role": "user", "content": notes},
                ],
                max_tokens=keys.max_summary_length,
            )
            answer = _THOUGHT.sub("", response.choices[0].message.content or "")
            summary = answer.rpartition("<answer>")[2].partition("</answer>")[0].strip()
        self._summary, self._summarised = summary, len(self) - len(last)

    def _length(self, text: str) -> int:
        if not (path := self.config.train_model_tokenizer_path):
            return max(1, len(text) // _CHARACTERS_A_TOKEN)
        with _LOADING:
            tokenizer = _tokenizer(path)
        return len(tokenizer.encode(text, add_special_tokens=False))


@cache
def _tokenizer(path: str) -> Any:
    return AutoTokenizer.from_pretrained(path, local_files_only=True)
