import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM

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


@pytest.mark.parametrize(
    ("model_type", "key"),
    [
        ("glm4_moe", "n_routed_experts"),
        ("deepseek_v3", "n_routed_experts"),
        ("gpt_oss", "num_local_experts"),
    ],
)
def test_only_the_experts_that_a_token_uses_count(tmp_path, model_type, key):
    def layers(experts):
        sizes = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_experts_per_tok": 2}
        config = AutoConfig.for_model(model_type, **sizes, **{key: experts})
        config.save_pretrained(folder := tmp_path / str(experts))
        return read_cost(folder).token, config.hidden_size

    (few, hidden), (many, _) = layers(8), layers(64)
    assert many - few == pytest.approx(56 * hidden)  # only the router grows
