"""What vLLM records of routes. test_families.py replays them from a real engine."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import pad
from transformers import AutoConfig

from agentic_rl.errors import UserError
from agentic_rl.samplers.vllm.ascend_routes import own_tokens
from agentic_rl.samplers.vllm.routes import RouteReader


@pytest.mark.parametrize(("experts", "size"), [(256, 1), (384, 2)])
def test_dense_layers_are_dropped_and_blanks_are_refused(experts, size):
    model = AutoConfig.for_model("deepseek_v3", first_k_dense_replace=1, n_routed_experts=experts)
    given, read = np.zeros((5, 3, 2), np.uint16), RouteReader(model)
    given[:4, 1:, 0] = experts - 1
    assert read(given, 4).tolist() == [[[experts - 1, 0]] * 2] * 4
    assert read(given, 4).itemsize == size
    for routes, tokens, what in [(given, 5, "in layer 1"), (given, 7, "of 2 of"), (None, 1, "1")]:
        with pytest.raises(UserError, match=f"{what}.*trainer.replay_routes: false"):
            read(routes, tokens)


def as_on_ascend(engines, own, exchange, ranks):
    """What each tensor rank's router sees, as in vllm-ascend's `prepare_finalize.py`."""

    def padded(tokens, length):
        return pad(tokens, (0, 0, 0, max(0, length - len(tokens))), value=-1)

    most = max(map(len, engines))
    if exchange == "ALLGATHER":
        return [torch.cat([padded(tokens, most) for tokens in engines])] * ranks
    length = ranks if exchange == "ALLTOALL" else most + -most % ranks
    return padded(engines[own], length).tensor_split(ranks)


@pytest.mark.parametrize("exchange", ["ALLGATHER", "MC2", "ALLTOALL"])
def test_on_ascend_an_engine_records_its_own_tokens_in_every_layout(exchange):
    def check(counts, own, ranks):
        engines, sent = [torch.randint(1, 99, (count, 2)) for count in counts], []
        across = SimpleNamespace(num_tokens_across_dp_cpu=counts) if len(counts) > 1 else None
        kind, group = SimpleNamespace(name=exchange), SimpleNamespace(world_size=ranks)
        context = SimpleNamespace(num_tokens=counts[own], moe_comm_type=kind, dp_metadata=across)
        group.all_gather = lambda x, dim: sent.append(x) or x.repeat(ranks, 1)
        for part in (parts := as_on_ascend(engines, own, exchange, ranks)):
            own_tokens(part, context, own, group)  # to learn what each rank sends
        assert len(sent) in (0, ranks)
        group.all_gather = lambda x, dim: torch.stack(sent).flatten(0, 1)
        assert torch.equal(own_tokens(parts[0], context, own, group), engines[own])

    for counts in ([1], [3], [8], [11], [5, 7], [1, 9, 2], [4, 4]):
        for own in range(len(counts)):
            for ranks in (1, 2, 4):
                check(counts, own, ranks)
