import random
import weakref
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from agentic_rl.core.segments import Segments
from agentic_rl.devices import attention
from tests.support import forests
from tests.support.cuda_attention import cuda_kernels_on_the_cpu


@pytest.fixture(params=["cpu", "cuda"])
def attend(request):
    with cuda_kernels_on_the_cpu():
        yield attention.forest_attention if request.param == "cpu" else attention._on_cuda


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_equals_attention_under_a_dense_mask(attend, dtype):
    for forest in [
        *map(forests.random_forest, range(10)),
        ([5], [0]),
        ([5, 1, 3], [0, 0, 0]),
        ([1, 1, 1], [0, 1, 1]),
        forests.trunk_first(12, 4, 2),
        forests.trunk_last(12, 4, 2),
    ]:
        forests.assert_equals_dense_attention(attend, *forest, dtype)


@pytest.mark.parametrize("head_size", [4, 20, 200, 256, 264])
def test_any_head_size(attend, head_size):
    forests.assert_equals_dense_attention(attend, [5, 3, 2], [0, 2, 4], torch.float16, head_size)


@pytest.mark.parametrize("seed", range(6))
def test_attention_over_cache_slots(attend, seed):
    """Paths come in any order, and only their last tokens have queries."""
    torch.manual_seed(seed)
    rng, forest = random.Random(seed), forests.random_forest(seed)
    slots = np.random.default_rng(seed).permutation(99)
    paths = [slots[path] for path in rng.choices(forests.paths_of(*forest), k=7)]
    lengths = [rng.randint(1, len(path)) for path in paths]
    seen = [p[: end + 1] for p, n in zip(paths, lengths, strict=True) for end in range(len(p))[-n:]]
    visible = torch.from_numpy(np.stack([np.isin(np.arange(99), keys) for keys in seen]))
    q, (k, v) = torch.randn(len(seen), 4, 8), torch.randn(99, 2, 2, 8).unbind(1)

    output = attend(q, k, v, Segments.of_cache(lengths, paths), 0.3)

    torch.testing.assert_close(output, forests.dense_attention(q, k, v, visible, 0.3).float())


class Meter(TorchDispatchMode):
    """Counts operators and the bytes of their live results, and refuses tensors on the host."""

    def __init__(self):
        super().__init__()
        self.calls, self.live, self.peak = Counter(), weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **(kwargs or {}))
        self.calls[operator.overloadpacket.__name__] += 1
        assert not any(x.is_cpu for x in tree_leaves(args) if torch.is_tensor(x))
        self.live |= {x.untyped_storage() for x in tree_leaves(results) if torch.is_tensor(x)}
        self.peak = max(self.peak, self.bytes())
        return results

    def bytes(self):
        return sum(storage.nbytes() for storage in self.live)


def dry_run(forest, dtype):
    """A layer of Qwen3-8B. Gives the calls, and the kept and peak bytes as multiples of q's."""
    segments = Segments.of_forest(*forest).to(torch.device("meta"))
    with Meter() as meter:
        q, k, v = (
            torch.empty(sum(forest[0]), heads, 128, dtype=dtype, device="meta", requires_grad=True)
            for heads in (32, 8, 8)
        )
        output = attention.forest_attention(q, k, v, segments, 0.1)
        kept = meter.bytes()
        torch.autograd.grad(output, (q, k, v), torch.empty_like(output))
    return meter.calls, kept / q.nbytes, meter.peak / q.nbytes


TRUE_SIZES = {  # and the number of rounds
    "no sharing": (([4096] * 32, [0] * 32), 1),
    "a group": (forests.group(20_000, 16, 7000), 2),
    "groups": (forests.groups(2000, 300, 100, 8, 40), 3),
    "trunk first": (forests.trunk_first(200, 320, 320), 9),
    "trunk last": (forests.trunk_last(200, 320, 320), 9),
}


@pytest.mark.parametrize(("forest", "rounds"), TRUE_SIZES.values(), ids=TRUE_SIZES)
def test_calls_and_memory_at_128k_tokens(forest, rounds):
    calls, kept, peak = dry_run(forest, torch.bfloat16)
    assert calls["_flash_attention_forward"] == calls["_flash_attention_backward"] == rounds
    assert calls.total() <= 40 * rounds
    assert kept < 2.53  # q, k, v and the output are 2.5, and the log-sum-exp is 1/64
    assert peak <= (5.1 if rounds == 1 else 10)


def test_float32_pads_no_short_segment_to_a_long_one():
    forest = [64_000] + [64] * 1000, [0] + [64_000] * 1000
    calls, _, peak = dry_run(forest, torch.float32)
    assert calls["_efficient_attention_forward"] == 3 * 4  # calls, and query heads for a key head
    assert peak <= 7
