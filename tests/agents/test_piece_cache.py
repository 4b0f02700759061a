import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from agentic_rl.agents.piece_cache import PieceCache
from agentic_rl.agents.plugin.prompts import PromptEncoder
from agentic_rl.agents.text import TextCodec

# Beside ordinary markers: every way in which an added token can depend on the text around it.
ADDED = [
    *(AddedToken(text, special=True) for text in ("<s>", "</s>", "[INST]", "<in>", "<p>")),
    AddedToken("<think>", normalized=False),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<word>", single_word=True, special=True),
    AddedToken("<norm>", normalized=True),
    AddedToken("a<in>", normalized=False),
    AddedToken("<p>b", lstrip=True, normalized=False),
    AddedToken("\n\n", normalized=False),
    AddedToken("ab", single_word=True, normalized=False),
]
BITS = [t.content for t in ADDED] + ["a", "b", "hello", " ", "  ", "\n", "<", ">", "é", "\u0338"]


def tokenizer_of(kind, template="<s> $A", **options):
    core = Tokenizer(models.BPE(unk_token="?"))
    if kind == "byte-level":
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    rng = random.Random(0)
    corpus = ["".join(rng.choices(BITS, k=12)) for _ in range(100)]
    core.train_from_iterator(corpus, BpeTrainer(special_tokens=["?"], show_progress=False))
    core.add_tokens(ADDED)
    ends = [(end, core.token_to_id(end)) for end in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options
    )


@pytest.mark.parametrize("kind", ["byte-level", "first", "always", "legacy"])
def test_pieces_give_the_ids_of_the_whole_text(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(1)
    codec = TextCodec(tokenizer, frozenset())
    pieces = PieceCache(tokenizer, codec.encode)
    for _ in range(300):
        bits = rng.choices(BITS, k=rng.randint(1, 14))
        text = "".join(codec.escape(bit) if rng.random() < 0.1 else bit for bit in bits)
        continues = rng.random() < 0.5
        expected = codec.encode(text, continues=continues)
        assert pieces.encode(text, continues=continues, room=50) == expected, text


@pytest.mark.parametrize(
    ("kind", "template", "options"),
    [
        ("first", "<s> $A", {}),
        ("legacy", "<s> $A </s>", {}),
        ("byte-level", "$A", {}),
        ("first", "$A", {"split_special_tokens": True}),
    ],
)
def test_a_plugins_prompt_has_the_tokenizers_ids(kind, template, options):
    tokenizer, rng = tokenizer_of(kind, template, **options), random.Random(2)
    encoder = PromptEncoder(TextCodec(tokenizer, frozenset()))
    for text in ("".join(rng.choices(BITS, k=rng.randint(1, 14))) for _ in range(200)):
        expected = tokenizer.encode(text, add_special_tokens=not text.startswith("<s>"))
        assert encoder.encode(text) == expected, text


def test_a_piece_that_grows_at_every_call_is_not_kept_each_time():
    pieces = PieceCache(tokenizer_of("first"), lambda text, continues: [0] * len(text))
    for length in range(100):
        pieces.encode("<s>" + "a" * length, continues=False, room=200)
    assert sum(map(len, pieces._pieces.values())) < 410
