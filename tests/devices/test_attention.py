import pytest
import torch

from agentic_rl.core.segments import Segments
from agentic_rl.devices import attention


@pytest.mark.parametrize("kept_keys", [0, 100], ids=["recomputed", "kept"])
@pytest.mark.parametrize("chunk", [2, 512])
@pytest.mark.parametrize("kernel", ["cpu", "cuda"])
def test_equals_attention_under_a_dense_mask(monkeypatch, kernel, chunk, kept_keys):
    monkeypatch.setitem(attention._KERNELS, "cpu", attention._KERNELS[kernel])
    monkeypatch.setattr(attention, "_QUERY_CHUNK", chunk)
    monkeypatch.setattr(attention, "_MAX_KEPT_KEYS_PER_TOKEN", kept_keys)
    paths = [[0, 1, 2, 3, 4], [0, 1, 2, 5, 6, 7, 8, 9], [0, 1, 2, 5, 10], [11, 12]]
    segments = Segments([5, 5, 1, 2], [5, 8, 5, 2], torch.tensor([i for p in paths for i in p]))
    visible = torch.zeros(13, 13, dtype=torch.bool)
    for path in paths:
        for depth, token in enumerate(path):
            visible[token, path[: depth + 1]] = True
    torch.manual_seed(0)
    q, k, v = (torch.randn(13, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) * 0.3
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, dim=1))

    output = attention.forest_attention(q, k, v, segments, scale=0.3)

    torch.testing.assert_close(output, expected)
    upstream = torch.randn_like(output)
    actual, wanted = (torch.autograd.grad(o, (q, k, v), upstream) for o in (output, expected))
    torch.testing.assert_close(actual, wanted)
