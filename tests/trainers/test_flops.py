import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from agentic_rl.batching.rows import to_batch
from agentic_rl.batching.sorted_rows import SortedRows
from agentic_rl.trainers.flops import flops_of_pass, read_cost
from tests.support.episodes import episode, turn

LENGTH = 40


def flops_of(folder, batch, trains=False):
    work = SortedRows.of(batch, 16).work
    return flops_of_pass(read_cost(folder), work, trains=trains, has_frozen_weights=False)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3-moe"])
def test_a_row_costs_what_torch_counts(tiny, family, trains):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(tiny(family), **eager)
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.arange(LENGTH)[None], logits_to_keep=10).logits
        if trains:
            logits.sum().backward()
    by_module = counter.get_flop_counts()
    attention = sum(
        ops.get(torch.ops.aten.bmm, 0) for n, ops in by_module.items() if n.endswith("self_attn")
    )
    rotary = sum(sum(ops.values()) for n, ops in by_module.items() if n.endswith("rotary_emb"))
    masked = attention * (LENGTH - 1) / (2 * LENGTH)

    batch = to_batch([episode(turn(range(LENGTH - 9), range(10)))])
    counted = flops_of(tiny(family), batch, trains)
    assert counted == pytest.approx(counter.get_total_flops() - masked - rotary)


def test_a_shared_prefix_counts_once(tiny):
    def flops(*replies):
        batch = to_batch([episode(turn([3] * LENGTH, reply)) for reply in replies])
        return flops_of(tiny(), batch)

    prefix = flops([4]) - 2 * read_cost(tiny()).action
    assert flops([4, 5, 6], [7, 8]) == flops([4, 5, 6]) + flops([7, 8]) - prefix
