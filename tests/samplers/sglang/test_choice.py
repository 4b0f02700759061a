"""The filters, against transformers' own. They need no engine."""

from types import SimpleNamespace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.samplers.sglang.choice import ORDER_KEY, Chooser, Order

DRAWS = 400
LOGITS = torch.tensor([[1.0, 0.1, 0.9, 0.8, -0.2, 0.6, 0.4, -0.5]])
FILTERS = [
    {},
    {"top_k": 3},
    {"top_k": 99},
    {"top_p": 0.5},
    {"min_p": 0.4},
    {"min_p": 0.25, "top_k": 5, "top_p": 0.7},
]


def drawn(settings, ends=(), banned=()):
    """The tokens that each of the settings gives, when all are in one batch."""
    orders = [Order(each, seed, 0) for each in settings for seed in range(DRAWS)]
    params = (SimpleNamespace(custom_params={ORDER_KEY: order.to_text()}) for order in orders)
    requests = [SimpleNamespace(sampling_params=p, origin_input_ids=[1]) for p in params]
    output = SimpleNamespace(next_token_logits=LOGITS.repeat(len(orders), 1))
    batch = SimpleNamespace(seq_lens_cpu=torch.ones(len(orders), dtype=torch.long))
    tokens = Chooser(None, ends, banned, pins=False).sample(requests, output, batch)
    expected = (LOGITS[0] / 0.8).log_softmax(0)[tokens]
    assert output.next_token_logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-6)
    return [set(some.tolist()) for some in tokens.split(DRAWS)]


def allowed(min_p=0.0, top_k=99, top_p=1.0):
    scores = LOGITS / 0.8
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    return set(scores[0].isfinite().nonzero().flatten().tolist())


def test_each_request_has_its_own_filters():
    settings = [SamplingSettings(1, temperature=0.8, **keys) for keys in FILTERS]
    assert drawn(settings) == [allowed(**keys) for keys in FILTERS]


def test_bans():
    settings = [SamplingSettings(1, least, temperature=0.8) for least in (0, 1)]
    assert drawn(settings, ends={0}, banned={2}) == [allowed() - {2}, allowed() - {0, 2}]
