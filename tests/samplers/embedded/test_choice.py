import pytest
import torch

from agentic_rl.core.sampling import SampleRequest, SamplingSettings
from agentic_rl.samplers.embedded.choice import choose
from agentic_rl.samplers.embedded.scheduler import Generation
from agentic_rl.samplers.reply import ReplyRules

# Seven tokens: two blocks, the second one padded.
P = torch.tensor([0.05, 0.4, 0.01, 0.2, 0.1, 0.09, 0.15])
DRAWS = 8000
RULES = ReplyRules(99, len(P), frozenset({3}), str)


def only(*tokens):
    return P * torch.isin(torch.arange(7), torch.tensor(tokens))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, P),
        ({"temperature": 0.5}, P**2),
        ({"temperature": 0}, only(1)),
        ({"top_k": 2}, only(1, 3)),
        ({"top_p": 0.7}, only(1, 3, 6)),
        ({"top_k": 3, "top_p": 0.7}, only(1, 3)),
        ({"min_p": 0.24}, only(1, 3, 4, 6)),
        ({"min_new_tokens": 3}, only(0, 1, 2, 4, 5, 6)),
        (
            {"presence_penalty": 0.5, "frequency_penalty": 0.25},
            P * torch.tensor([0, -1.0, 0, 0, 0, 0, 0]).exp(),
        ),
    ],
)
def test_draws_follow_the_settings_and_logprobs_ignore_the_filters(settings, weights):
    settings = SamplingSettings(9, **settings)
    generations = [Generation(SampleRequest([0], settings, seed), RULES) for seed in range(DRAWS)]
    for generation in generations:
        generation.tokens += [1, 1]
        generation.logprobs += [0.0, 0.0]

    tokens, logprobs, _ = zip(*choose(P.log().repeat(DRAWS, 1), generations, {3}), strict=True)

    shares = torch.tensor(tokens).bincount(minlength=7) / DRAWS
    torch.testing.assert_close(shares, weights / weights.sum(), atol=0.02, rtol=0)
    assert not shares[weights == 0].any()
    unfiltered = (P.log() / (settings.temperature or 1)).log_softmax(0)
    torch.testing.assert_close(torch.tensor(logprobs), unfiltered[list(tokens)])
