import shutil

import pytest
from tokenizers import Tokenizer

from agentic_rl.errors import UserError
from agentic_rl.weights.tokenizer import read_tokenizer
from tests.support.folders import edit

TEXT = "the answer is  what the question asks: 12345, 你好\n\n"


@pytest.mark.parametrize("name", ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize("model_type", ["llama", "qwen3", "mistral"])
def test_the_ids_are_those_of_tokenizer_json_whatever_class_is_named(model_copy, model_type, name):
    edit(model_copy / "config.json", model_type=model_type)
    edit(model_copy / "tokenizer_config.json", tokenizer_class=name)
    (model_copy / "tekken.json").write_text("{}")
    expected = Tokenizer.from_file(str(model_copy / "tokenizer.json")).encode(TEXT).ids
    tokenizer = read_tokenizer(model_copy)
    assert tokenizer.encode(TEXT, add_special_tokens=False) == expected
    assert tokenizer.decode(expected) == TEXT


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_folder_without_a_vocabulary_is_refused(tiny, tmp_path, family):
    shutil.copy(tiny(family) / "config.json", tmp_path)
    with pytest.raises(UserError, match="tokenizer"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("text", ["", "[]", '{"model": '])
def test_a_damaged_file_is_refused(model_copy, name, text):
    (model_copy / name).write_text(text)
    with pytest.raises(UserError, match=r"the tokenizer in .* cannot be read"):
        read_tokenizer(model_copy)
