"""Real chat templates, read from the trl package, on small tokenizers with their added tokens."""

# ruff: noqa: RUF001
import asyncio
import importlib.util
import itertools
import re
from collections import defaultdict
from functools import cache
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from agentic_rl.agents.conformance import try_conversation
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.chat_template import find_turn_ends
from agentic_rl.core.sampling import Sample
from agentic_rl.errors import UserError

_TRL = importlib.util.find_spec("trl")
needs_trl = pytest.mark.skipif(not _TRL, reason="trl needs Python 3.11")

# By the start of a template's name: the tokenizer's BOS and EOS.
_BOS_AND_EOS = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "diffusion_gemma": ("<bos>", "<eos>"),
    "gemma": ("<bos>", "<eos>"),
    "glm": (None, "<|endoftext|>"),
    "gptoss": ("<|startoftext|>", "<|return|>"),
    "idefics": ("<s>", "<end_of_utterance>"),
    "inkling": (None, "<|content_model_end_sampling|>"),
    "laguna": ("〈|EOS|〉", "</assistant>"),
    "llama": ("<|begin_of_text|>", "<|eot_id|>"),
    "llava": ("<s>", "</s>"),
    "mistral": ("<s>", "</s>"),
    "muse": ("<|begin_of_text|>", "<|eot|>"),
    "olmo": ("<|endoftext|>", "<|endoftext|>"),
    "phi": ("<s>", "<|endoftext|>"),
    "smolvlm": ("<|im_start|>", "<end_of_utterance>"),
    "": ("<|startoftext|>", "<|im_end|>"),
}
_SPECIAL = re.compile(
    r"<\|[\w/]+\|?>|<\w+\|>|<(?:start|end)_of_\w+>|<image>|<sop>|\[gMASK\]|\[/?[A-Z][A-Z_]{2,}\]"
)
# Added tokens that the real tokenizers do not flag as special.
_NOT_SPECIAL = re.compile(
    r"<｜[\w▁]+｜>|｜DSML｜|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls)>"
)
# Their tokenizers are SentencePiece's, in which [INST] is plain text.
_SENTENCE_PIECE = ("mistral", "mistral_v2", "mistral_v3", "llava_next")


@cache
def sources():
    """Each distinct template, by its file's name."""
    files = (Path(_TRL.origin).parent / "chat_templates").glob("*.jinja") if _TRL else ()
    texts = {f.stem: f.read_text(encoding="utf-8") for f in sorted(files, key=lambda f: f.stem)}
    names = {text: name for name, text in reversed(texts.items()) if "_training" not in name}
    return {name: text for text, name in reversed(names.items())}


@cache
def real_tokenizer(name):
    source = sources()[name]
    bos, eos = next(pair for start, pair in _BOS_AND_EOS.items() if name.startswith(start))
    is_sentence_piece = name in _SENTENCE_PIECE
    core = _sentence_piece() if is_sentence_piece else _byte_level()
    special = [bos or eos, eos, *([] if is_sentence_piece else _SPECIAL.findall(source))]
    others = set(_NOT_SPECIAL.findall(source)) - set(special)
    if "r1_distill" in name:  # Qwen and Llama models, with only these of DeepSeek's tokens
        others = {token for token in others if "tool" not in token}
    core.add_special_tokens(sorted(set(special)))
    core.add_tokens([AddedToken(token, normalized=False) for token in sorted(others)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=bos, eos_token=eos, chat_template=source
    )


def _byte_level():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: id for id, char in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return core


def _sentence_piece():
    pieces = ["▁", *map(chr, range(33, 127)), *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    core = Tokenizer(models.BPE(vocabulary, merges=[], byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return core


class Writer:
    """A sampler that writes these texts in turn. One without an end token was cut off."""

    def __init__(self, codec, texts):
        self.prompt_ids, self._codec, self._texts = [], codec, itertools.cycle(texts)

    @property
    def prompts(self):
        return list(map(self._codec.decode, self.prompt_ids))

    async def sample(self, request):
        self.prompt_ids.append(request.prompt_ids)
        text = next(self._texts)
        ids = self._codec.encode(text, continues=True)
        has_ended = ids[-1] in self._codec.ends or text.endswith(request.settings.stop)
        return Sample(ids, [0.0] * len(ids), "stop" if has_ended else "length", version=0)


def real_policy(name, *texts, **template_kwargs):
    tokenizer = real_tokenizer(name)
    ends = find_turn_ends(tokenizer, (), template_kwargs).ids
    codec = TextCodec(tokenizer, ends, template_kwargs)
    return Policy(Writer(codec, texts), codec, 2**16, len(tokenizer))


@cache
def conformance(name):
    """What the conformance test finds, or the error with which it refuses the template."""
    try:
        return asyncio.run(try_conversation(real_policy(name)))
    except UserError as error:
        return error


def conformance_table():
    """The table in docs/models.md."""
    names = defaultdict(list)
    for name in sources():
        if isinstance(found := conformance(name), UserError):
            names[f"Refused: {str(found).partition(';')[0]} | |"].append(name)
        else:
            thinking = {True: "yes", False: "off by default", None: "no"}[found.thinks]
            names[f"`{found.tool_format}` | {thinking} | {found.rows}"].append(name)
    rows = (f"| {', '.join(same)} | {result} |\n" for result, same in names.items())
    return "| Templates | Tool format | Thinks | Rows |\n|---|---|---|---|\n" + "".join(rows)
