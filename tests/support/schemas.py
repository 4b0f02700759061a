"""A schema with so few answers that its masks can be worked out without llguidance."""

import json
from functools import cache
from itertools import product

import torch

from agentic_rl.core.sampling import Constraint
from tests.support.tiny import VOCABULARY, make_tokenizer

END = 2
WORDS = ["the answer", "the question", "there", "think again", "hello"]


def schema_of(keys):
    properties = {key: {"enum": WORDS} for key in keys}
    closed = {"required": list(keys), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


SCHEMA = schema_of("ab")
# It compiles, but no value for its key can even begin.
DEAD_END = schema_of("a") | {
    "properties": {"a": {"$ref": "#/$defs/x"}},
    "$defs": {"x": {"$ref": "#/$defs/x"}},
}
ANSWERS = [json.dumps({"a": a, "b": b}) for a, b in product(WORDS, WORDS)]


def constraint(schema=SCHEMA, begun=""):
    ids = tuple(make_tokenizer().encode(begun))
    return Constraint(json.dumps(schema), f"start: answer <[{END}]>", ids)


@cache
def _spellings():
    tokenizer = make_tokenizer()
    return [tokenizer.decode([id]) for id in range(len(tokenizer))]


def spelled(ids):
    return "".join(_spellings()[id] for id in ids if id != END)


def allowed(text):
    """[vocabulary]: the tokens after which `text` still begins one of the `ANSWERS`."""
    mask = torch.zeros(VOCABULARY, dtype=torch.bool)
    for id, spelling in enumerate(_spellings()):
        mask[id] = any(answer.startswith(text + spelling) for answer in ANSWERS)
    mask[END] = text in ANSWERS
    return mask


def distributions(model, context, sampled, temperature, begun=""):
    """By plain transformers, from all the logits. With `begun` None, the reply had no schema."""
    logits = model(torch.tensor([context + sampled])).logits[0, len(context) - 1 : -1]
    if begun is not None:
        masks = [allowed(begun + spelled(sampled[:n])) for n in range(len(sampled))]
        logits = logits.masked_fill(~torch.stack(masks), -torch.inf)
    return torch.distributions.Categorical(logits=logits / temperature)


def logprobs(model, asked, sample, begun=""):
    temperature = asked.settings.logprob_temperature
    each = distributions(model, asked.prompt_ids, sample.ids, temperature, begun)
    return each.log_prob(torch.tensor(sample.ids)).tolist()
