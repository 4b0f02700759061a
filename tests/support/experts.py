"""A grouped kernel against one plain product for each expert."""

import torch

from agentic_rl.devices.grouped import _GroupedLinear


def assert_equals_one_product_each(kernel_for):
    """With idle experts, and with weights that lie apart or end to end in one buffer."""
    for counts, is_buffered in [([3, 0, 5], False), ([0, 7, 1], True), ([0, 0, 0], True)]:
        x = torch.randn(sum(counts), 16, requires_grad=True)
        values, totals = torch.randn(4, 8, 16)[1:], torch.ones(4, 8, 16)[1:]
        weights = [(w if is_buffered else w.clone()).requires_grad_() for w in values.unbind()]
        for weight, total in zip(weights, totals if is_buffered else (), strict=False):
            weight.main_grad = total
        plain = torch.cat([rows @ w.T for rows, w in zip(x.split(counts), weights, strict=True)])
        upstream = torch.randn_like(plain)
        d_x, *d_weights = torch.autograd.grad(plain, [x, *weights], upstream)

        output = _GroupedLinear.apply(x, kernel_for(counts), counts, *weights)
        output.backward(upstream)

        torch.testing.assert_close((output, x.grad), (plain, d_x))
        found = list(totals - 1) if is_buffered else [weight.grad for weight in weights]
        torch.testing.assert_close(found, d_weights)
        assert all((weight.grad is None) == is_buffered for weight in weights)
