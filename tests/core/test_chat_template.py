from importlib.util import find_spec
from pathlib import Path

import pytest

from agentic_rl.core.chat_template import find_turn_ends
from tests.support.tiny import CHATML, make_tokenizer

EOS = "<|endoftext|>"
CALLS = ["<tool_call>", "</tool_call>"]
SENTENCE = "<\uff5cend\u2581of\u2581sentence\uff5c>"
# A real template: the end of a reply, the end of a call, and added tokens that end no turn.
REAL = {
    "qwen2_5_base": ("<|im_end|>", "<|im_end|>", CALLS),
    "qwen3": ("<|im_end|>", "<|im_end|>", [*CALLS, "<think>", "</think>"]),
    "qwen3_coder": ("<|im_end|>", "<|im_end|>", CALLS),
    "glm4moe": ("<|user|>", "<|observation|>", [*CALLS, "</arg_value>", "<tool_response>"]),
    "gptoss": ("<|return|>", "<|call|>", ["<|end|>", "<|start|>", "<|message|>"]),
    "llama3_1": ("<|eot_id|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
    "llama3_1_v2": ("<|eot_id|>", "<|eot_id|>", ["<|start_header_id|>", "<|end_header_id|>"]),
    "gemma3": ("<end_of_turn>", "<end_of_turn>", ["<start_of_turn>", "\n"]),
    "gemma4": ("<turn|>", "<|tool_response>", ["<tool_call|>", '<|"|>']),
    "deepseek_r1_distill": (SENTENCE, SENTENCE, []),
    "mistral_v3": (EOS, EOS, ["[INST]"]),
    "phi3": ("<|end|>", "<|end|>", ["<|user|>"]),
    "cohere2": ("<|END_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", ["<|END_RESPONSE|>"]),
    "olmo3_instruct": (EOS, EOS, ["</function_calls>"]),
    "smolvlm": ("<end_of_utterance>", "<end_of_utterance>", []),
}


def base_tokenizer(template, tokens=()):
    tokenizer = make_tokenizer(template)
    tokenizer.eos_token, tokenizer.bos_token = EOS, "<|im_start|>"
    tokenizer.add_tokens(list(tokens))
    return tokenizer


@pytest.mark.skipif(not find_spec("trl"), reason="trl ships the templates")
@pytest.mark.parametrize("name", REAL)
def test_a_base_model_stops_where_a_real_template_ends_its_turn(name):
    reply, call, others = REAL[name]
    file = Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja"
    tokenizer = base_tokenizer(file.read_text("utf-8"), [reply, call, *others])
    ends, spelled = find_turn_ends(tokenizer), tokenizer.convert_ids_to_tokens
    assert spelled([ends.after_reply, ends.after_call]) == [reply, call]
    assert set(spelled(list(ends.ids))) == {EOS, reply, call}
    assert ends.missing_token is None


@pytest.mark.parametrize(
    "template", [None, "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"]
)
def test_without_a_token_in_the_template_the_eos_and_the_listed_ids_end_a_turn(template):
    ends = find_turn_ends(base_tokenizer(template), listed=[7])
    assert (ends.ids, ends.after_reply, ends.after_call, ends.missing_token) == ({0, 7}, 0, 0, None)


def test_an_end_that_is_no_token_is_named():
    ends = find_turn_ends(base_tokenizer(CHATML.replace("im_end", "eot_id")))
    assert (ends.ids, ends.missing_token) == ({0}, "<|eot_id|>")


def test_the_templates_options_count():
    tokenizer = base_tokenizer(CHATML.replace("<|im_end|>", "{{ end }}"))
    assert find_turn_ends(tokenizer, template_kwargs={"end": "<|im_end|>"}).after_reply == 2
