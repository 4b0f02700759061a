"""Shapes of forests, as the lengths and starts of their segments, and dense attention over them."""

import random

import torch

from agentic_rl.core.segments import Segments


def random_forest(seed, most_segments=14):
    rng, lengths, starts, depth = random.Random(seed), [], [], 0
    for _ in range(rng.randint(1, most_segments)):
        starts.append(
            rng.choice([depth, rng.randint(0, depth), rng.randint(depth * 3 // 4, depth)])
        )
        lengths.append(rng.randint(1, 6))
        depth = starts[-1] + lengths[-1]
    return lengths, starts


def group(prompt, replies, reply):
    return [prompt + reply] + [reply] * (replies - 1), [0] + [prompt] * (replies - 1)


def groups(system, count, prompt, replies, reply):
    lengths, starts = group(prompt, replies, reply)
    lengths, starts = lengths * count, [system + start for start in starts] * count
    return [system + lengths[0], *lengths[1:]], [0, *starts[1:]]


def trunk_first(turns, turn, thought):
    return [turns * turn] + [thought] * turns, [0, *range(turns * turn, 0, -turn)]


def trunk_last(turns, turn, thought):
    return [turn + thought] * turns, list(range(0, turns * turn, turn))


def paths_of(lengths, starts):
    paths, size = [[]], 0
    for length, start in zip(lengths, starts, strict=True):
        paths.append([*paths[-1][:start], *range(size, size := size + length)])
    return paths[1:]


def visible_keys(lengths, starts):
    visible = torch.zeros(sum(lengths), sum(lengths), dtype=torch.bool)
    for path, start in zip(paths_of(lengths, starts), starts, strict=True):
        for depth in range(start, len(path)):
            visible[path[depth], path[: depth + 1]] = True
    return visible


def dense_attention(q, k, v, visible, scale):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)


def assert_equals_dense_attention(attend, lengths, starts, dtype=torch.float32, head_size=8):
    """Outputs and gradients, with inputs that are views of one product, as in a model."""
    torch.manual_seed(0)
    fused = torch.randn(sum(lengths), 10, head_size).to(dtype).requires_grad_()
    inputs, scale = fused.split([6, 2, 2], dim=1), 0.8 * head_size**-0.5
    expected = dense_attention(*inputs, visible_keys(lengths, starts), scale).to(dtype)

    output = attend(*inputs, Segments.of_forest(lengths, starts), scale)

    upstream = torch.randn_like(expected)
    actual, wanted = (torch.autograd.grad(o, inputs, upstream) for o in (output, expected))
    for ours, theirs in zip((output, *actual), (expected, *wanted), strict=True):
        # A kernel rounds each part of a sum, so in 16 bits the error follows the largest value.
        rounding = 2 * torch.finfo(dtype).eps * theirs.abs().max().item()
        torch.testing.assert_close(ours, theirs, atol=max(1e-5, rounding), rtol=1.3e-6)
