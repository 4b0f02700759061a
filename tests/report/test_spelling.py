from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from agentic_rl.report.spelling import Speller
from tests.support.reports import tokenizer


def test_a_character_of_several_tokens_stands_at_its_last():
    speller, ids = Speller(tokenizer().backend_tokenizer), tokenizer().encode("中😀<|im_end|>")
    assert speller.tokens(ids) == ["", "", "中", "", "", "", "😀", "<|im_end|>"]
    assert speller.tokens([ids[0], *ids[:3], 999]) == ["\ufffd", "", "", "中", "⟨999⟩"]


def test_sentencepiece_keeps_its_spaces():
    words = Tokenizer(models.WordLevel({"▁a": 0, "▁cat": 1, "s": 2}, unk_token="s"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert Speller(words).tokens([1, 2, 0]) == [" cat", "s", " a"]
