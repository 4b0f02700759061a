from unittest.mock import Mock

import pytest
import torch

from agentic_rl.trainers import head
from agentic_rl.trainers.divergence import Predictions, policy_outputs
from tests.support.operators import Operators


@pytest.mark.parametrize("used", [(1, 0), (0, 1), (1, 1)], ids=["logprobs", "entropy", "both"])
@pytest.mark.parametrize("chunk_width", [1, 300, 1000])
def test_chunks_equal_full_logits(monkeypatch, chunk_width, used):
    monkeypatch.setattr(head, "CHUNK_LOGITS", chunk_width * 8)
    torch.manual_seed(0)
    hidden, weight = torch.randn(6, 4, requires_grad=True), torch.randn(523, 4, requires_grad=True)
    predictors = torch.tensor([0, 0, 0, 0, 2, 5, 5, 3])
    targets = torch.tensor([1, 1, 1, 127, 522, 0, 256, 512])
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


def test_chunks_are_aligned_and_few_bytes_move_for_a_logit():
    tokens, vocabulary = 3001, 151936 // 4  # a shard that is no multiple of 128
    options = {"device": "meta", "dtype": torch.bfloat16, "requires_grad": True}
    hidden, weight = torch.empty(tokens, 8, **options), torch.empty(vocabulary, 8, **options)
    targets = torch.empty(tokens, dtype=torch.long, device="meta")
    with Operators() as seen:
        shard = head.VocabularyShard(weight)
        head.token_outputs(hidden, shard, targets, targets.float()).logprobs.sum().backward()

    widths = [tensors[-1].shape[1] for name, tensors in seen.calls if name == "mm"]
    assert widths[:3] == [174 * 128, 122 * 128, 96]
    whole = (tensors for name, tensors in seen.calls if not name.startswith(("gather", "scatter")))
    moved = sum(t.nbytes for tensors in whole for t in tensors if t.numel() > 8 * vocabulary / 2)
    print(f"{moved / tokens / vocabulary:.1f} bytes a logit")
    assert moved / tokens / vocabulary < 65


@pytest.mark.parametrize("has_teacher", [False, True])
def test_a_filler_gets_zero_gradients_with_no_product_or_collective(has_teacher):
    hidden, weight = torch.ones(0, 4, requires_grad=True), torch.ones(200, 4, requires_grad=True)
    own = Predictions(hidden, head.VocabularyShard(weight, group=(group := Mock())))
    with Operators() as seen:
        targets, teacher = torch.ones(0, dtype=torch.long), own if has_teacher else None
        policy_outputs(own, targets, torch.ones(0), None, teacher)[-1].sum().backward()
    assert not group.mock_calls
    assert "mm" not in dict(seen.calls)
    assert (hidden.grad.shape, weight.grad.count_nonzero()) == ((0, 4), 0)


def test_a_critics_filler_needs_no_product_either():
    hidden, weight = (torch.ones(n, 4, dtype=torch.bfloat16, requires_grad=True) for n in (0, 1))
    with Operators() as seen:
        (values := head.token_values(hidden, weight)).sum().backward()
    assert not {"mm", "mv"} & dict(seen.calls).keys()
    assert (values.shape, values.dtype) == ((0,), torch.float32)
    assert (hidden.grad.shape, weight.grad.tolist()) == ((0, 4), [[0] * 4])


def test_bfloat16_gradients_keep_their_precision_where_the_target_is_nearly_certain():
    weight = torch.eye(256, dtype=torch.bfloat16, requires_grad=True)
    hidden, targets = 9 * weight.detach()[:8], torch.arange(8)  # p is 0.9993
    outputs = head.token_outputs(
        hidden, head.VocabularyShard(weight), targets, torch.full([8], 0.7)
    )
    exact = weight.detach().double().requires_grad_()
    expected = (hidden.double() @ exact.T / 0.7).log_softmax(1).diagonal()
    found, wanted = torch.autograd.grad((outputs.logprobs.sum(), expected.sum()), (weight, exact))
    torch.testing.assert_close(outputs.logprobs, expected.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(found.double(), wanted, atol=0, rtol=2**-6)
