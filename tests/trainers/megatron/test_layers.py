import pytest
import torch

from agentic_rl.trainers.megatron.layers import rederivable, rederiving


@pytest.mark.parametrize(
    ("use", "calls"),
    [(lambda y: y, 2), (lambda y: y.view_as(y), 2), (torch.t, 1), (lambda y: y.add_(1), 1)],
    ids=["itself", "an alias", "another view", "changed"],
)
def test_an_activation_is_made_again_only_where_that_gives_the_same(use, calls):
    x, weight = (torch.randn(3, 3, requires_grad=True) for _ in range(2))
    made = []

    def sine(x):
        made.append(1)
        return x.sin()

    with rederiving():
        total = (use(rederivable(sine, x)) @ weight).square().sum()
    expected = (use(x.sin()) @ weight).square().sum()
    torch.testing.assert_close(*(torch.autograd.grad(t, (x, weight)) for t in (total, expected)))
    assert len(made) == calls
