import random

import pytest
import torch

from agentic_rl.core.segments import Segments
from agentic_rl.devices import attention


def random_paths(seed):
    """Each continues any prefix of any earlier one."""
    rng, paths, lengths = random.Random(seed), [[]], []
    for _ in range(rng.randint(1, 9)):
        parent, size = rng.choice([paths[-1], *paths]), sum(lengths)
        lengths.append(rng.randint(1, 6))
        paths.append([*parent[: rng.randint(0, 2 * len(parent))], *range(size, size + lengths[-1])])
    return paths[1:], lengths


def segments_of(paths, lengths):
    return Segments(lengths, list(map(len, paths)), torch.tensor([i for p in paths for i in p]))


def test_a_prefix_is_read_once_for_all_that_follow_it():
    paths = [[0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 5], [0, 1, 6], [7]]
    blocks = segments_of(paths, [4, 1, 1, 1, 1]).blocks
    shared = [(rows, keys.tolist()) for rows, keys, is_causal in blocks if not is_causal]
    assert shared == [(slice(4, 6), [2]), (slice(4, 7), [0, 1])]


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("way", ["cpu", "cuda", "cuda, recomputed"])
def test_equals_attention_under_a_dense_mask(monkeypatch, way, seed):
    monkeypatch.setattr(attention, "_MAX_KEPT_KEYS_PER_TOKEN", 100 if way == "cuda" else 0)
    attend = attention.forest_attention if way == "cpu" else attention._on_accelerator
    segments = segments_of(*(layout := random_paths(seed)))
    paths, size = layout[0], sum(layout[1])
    visible = torch.zeros(size, size, dtype=torch.bool)
    for path in paths:
        for depth, token in enumerate(path):
            visible[token, path[: depth + 1]] = True
    torch.manual_seed(0)
    q, k, v = (torch.randn(size, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, dim=1)) * 0.3
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hqk,khd->qhd", weights, v.repeat_interleave(2, dim=1))

    output = attend(q, k, v, segments, scale=0.3)

    torch.testing.assert_close(output, expected)
    upstream = torch.randn_like(output)
    actual, wanted = (torch.autograd.grad(o, (q, k, v), upstream) for o in (output, expected))
    torch.testing.assert_close(actual, wanted)
