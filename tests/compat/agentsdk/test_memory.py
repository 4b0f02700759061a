import logging
from types import SimpleNamespace

import pytest

from agentic_rl import MemoryConfig, MemorySummary, Trajectory, runner
from agentic_rl.base.log.loggers import Loggers
from tests.support.tiny import make_tokenizer


class Summariser:
    """Stands in for a paid API."""

    def __init__(self, error=None):
        self.notes, self._error = [], error
        self.chat = SimpleNamespace(completions=self)

    def create(self, model, messages, max_tokens):
        if self._error:
            raise self._error
        self.notes.append(messages[-1]["content"])
        text = f"<think>hm</think><answer>summary {len(self.notes)}</answer>"
        return SimpleNamespace(choices=[SimpleNamespace(message=SimpleNamespace(content=text))])


def conversation(turns, **config):
    memory = MemorySummary({"before_raw_message": 2, "end_raw_message": -2} | config)
    memory.clear_memory("system", "Search.")
    memory.add_message({"role": "user", "content": "Who?"})
    for turn in range(turns):
        reply = {"role": "assistant", "content": f"<think>long</think>call {turn}"}
        result = {"role": "tool", "content": f"page {turn} " * 50, "tool_call_id": "a"}
        memory.add_message([reply, result], metadata=[{"reward": 0}])
    return memory


def test_without_summaries_a_prompt_is_the_whole_conversation_and_needs_no_tokenizer():
    memory = conversation(3, train_model_tokenizer_path="/path/to/tokenizer")
    prompt = memory.get_prompt_messages()
    assert prompt == [{"role": m["role"], "content": m["content"]} for m in memory.get_messages()]
    assert (len(memory), memory.get_window_messages(2)) == (8, prompt[-2:])


def test_thoughts_are_cut_only_between_the_first_and_the_last_messages():
    prompt = conversation(2).get_prompt_messages({"simplify_thinking": True})
    replies = [m["content"] for m in prompt if m["role"] == "assistant"]
    assert replies == ["<think>...</think>call 0", "<think>long</think>call 1"]


def test_a_long_conversation_is_summarised_once_in_parts_and_loses_nothing(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    lengths = {"max_prompt_length": 800, "max_summary_length": 50}
    keys = lengths | {"use_summary": True, "train_model_tokenizer_path": str(tmp_path)}
    memory = conversation(5, oai_client=(api := Summariser()), **keys)
    system, *rest = prompt = memory.get_prompt_messages()
    calls = len(api.notes)
    assert calls > 1
    assert system["content"].endswith(f"so far:\nsummary {calls}")
    assert rest == [{"role": "user", "content": "Who?"}, *memory.get_window_messages(2)]
    assert api.notes[1].startswith("summary 1\n")
    read = "".join(notes.removeprefix(f"summary {n}") for n, notes in enumerate(api.notes))
    middle = "".join(f"{m['role']}:{m['content']}" for m in memory.messages[2:-2])
    assert "".join(read.split()) == "".join(middle.split())
    assert (memory.get_prompt_messages(), len(api.notes)) == (prompt, calls)
    assert memory.get_total_length(prompt) <= 800


def test_the_summarisers_outage_is_raised():
    keys = {"use_summary": True, "max_prompt_length": 200, "max_summary_length": 50}
    with pytest.raises(ConnectionError):
        conversation(5, oai_client=Summariser(ConnectionError()), **keys).get_prompt_messages()


@pytest.mark.parametrize("keys", [{"use_sumary": True}, {"max_prompt_length": 9}])
def test_a_bad_config_is_refused_and_changes_nothing(keys):
    with pytest.raises(ValueError, match=next(iter(keys))):
        (config := MemoryConfig()).update(keys)
    assert config == MemoryConfig()


def test_the_other_names_that_agentsdks_examples_import(capsys):
    logger = Loggers("mine", logging.WARNING)
    logger.info("hidden")
    logger.warning("100%", iteration=1, steps=2)
    assert (capsys.readouterr().err, runner.Trajectory) == ("WARNING mine: 1/2: 100%\n", Trajectory)
