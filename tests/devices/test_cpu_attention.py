import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from agentic_rl.core.segments import Segments
from agentic_rl.devices import cpu_attention, cpu_matmul
from agentic_rl.devices.attention import forest_attention


@pytest.mark.parametrize("key_heads", [1, 2, 6])
def test_a_forest_in_tiles_equals_dense_attention(monkeypatch, key_heads):
    monkeypatch.setattr(cpu_matmul, "uses_onednn", lambda: True)
    monkeypatch.setattr(cpu_attention, "_LEAST_TILED_SCORES", 50)  # the last segment is too short
    monkeypatch.setattr(cpu_attention, "_TILE", 8)
    torch.manual_seed(0)
    q, k, v = (torch.randn(46, n, 4, requires_grad=True) for n in (6, key_heads, key_heads))
    seen = torch.ones(46, 46, dtype=torch.bool).tril()
    seen[30:, 21:30] = seen[43:, 30:43] = False
    by_head = (x.double().transpose(0, 1) for x in (q, k, v))
    dense = scaled_dot_product_attention(*by_head, seen, scale=0.7, enable_gqa=True).transpose(0, 1)

    found = forest_attention(q, k, v, Segments.of_forest([30, 13, 3], [0, 21, 21]), 0.7)

    weights = torch.randn_like(q)
    results = [(x, *torch.autograd.grad(x, (q, k, v), weights)) for x in (found, dense.float())]
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
