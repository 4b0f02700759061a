import pytest
import torch

from agentic_rl.trainers import head


@pytest.mark.parametrize("used", [(1, 0), (0, 1), (1, 1)], ids=["logprobs", "entropy", "both"])
@pytest.mark.parametrize("chunk_width", [1, 3, 100])
def test_chunks_equal_full_logits(monkeypatch, chunk_width, used):
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_width * 8)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 4, requires_grad=True), torch.randn(11, 4, requires_grad=True)
    predictors = torch.tensor([0, 0, 0, 0, 2, 5, 5, 3])
    targets = torch.tensor([1, 1, 1, 4, 10, 0, 7, 7])
    temperature = torch.tensor([0.7, 0.7, 1.0, 0.7, 2.0, 1.0, 1.0, 0.3])
    logits = hidden[predictors] @ weight.T / temperature[:, None]
    full = torch.distributions.Categorical(logits=logits)
    expected = (full.log_prob(targets), full.entropy())

    outputs = head.token_outputs(
        hidden[predictors], head.VocabularyShard(weight), targets, temperature
    )

    def gradients(values):
        mix = torch.linspace(-1, 2, len(targets))
        total = sum(value @ mix for value, use in zip(values, used, strict=True) if use)
        return torch.autograd.grad(total, (hidden, weight))

    torch.testing.assert_close(tuple(outputs), expected)
    torch.testing.assert_close(gradients(outputs), gradients(expected))
