"""The dry run's memory against what torch's allocator reports in real runs on the CPU."""

import pytest
import torch
import torch.distributed as dist

from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.weights.pieces import open_tensors
from tests.support.local import make_trainer
from tests.support.ranks import on_ranks
from tests.support.tiny import save_model
from tests.support.true_size import groups, make_job

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "vocab_size": 1024}
EXPERTS = {"moe_intermediate_size": 256, "num_experts": 4}
LAYOUTS = {
    "tensor": ("qwen2", {"parallelism": Parallelism(tensor=2, sequence=True)}),
    "pipeline": ("qwen3", {"parallelism": Parallelism(pipeline=2), "recompute": True}),
    "context": ("qwen3", {"parallelism": Parallelism(context=2)}),
    "experts": ("qwen3-moe", {"parallelism": Parallelism(data=2, expert=2)}),
    "fsdp": ("qwen3", {"parallelism": Parallelism(data=2), "backend": "hf"}),
    "lora": (
        "qwen2",
        {"parallelism": Parallelism(), "backend": "hf", "lora_rank": 8, "lora_alpha": 8},
    ),
}


def make_batch():
    return as_batch(groups(count=2, size=4, prompt_tokens=512, reply_tokens=128))


def allocations(events):
    for event in events:
        if event.name == "[memory]":
            yield event.start_time_ns, event.extra_fields.ptr, event.extra_fields.alloc_size
        yield from allocations(event.children)


def live_bytes(events):
    """The profiler misses what gloo's threads free, until the same memory is handed out again."""
    blocks = {}
    for _, start, size in sorted(allocations(events)):
        blocks.pop(start, None)
        if size > 0:
            blocks = {at: n for at, n in blocks.items() if at + n <= start or at >= start + size}
            blocks[start] = size
        yield sum(blocks.values())


def allocated_bytes(folder, options):
    """On each rank: the most during a step, and what is left after it."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        trainer = make_trainer(folder, **options)
        trainer.forward_backward(make_batch(), PolicyLoss())
        trainer.step(0.0)
    live = list(live_bytes(profiler.profiler.kineto_results.experimental_event_tree()))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (max(live), live[-1]))
    return everyone


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_peak_is_within_a_tenth_of_a_real_runs(tmp_path, layout):
    family, options = LAYOUTS[layout]
    folder = save_model(tmp_path, family, **SIZES | (EXPERTS if "moe" in family else {}))
    options = options | {"micro_batch_tokens": 1024}
    real = on_ranks(options["parallelism"], lambda: allocated_bytes(folder, options))
    stages = dry_run(make_job(folder, make_batch(), "cpu", **options))
    for stage, (peak, state) in zip(stages, (real[0], real[-1]), strict=False):
        dry = stage.phases["train"].device_bytes
        print(f"{layout}: dry {dry / 2**20:.1f} MiB, real {peak / 2**20:.1f} MiB")
        assert 0.1 < state / peak < 0.9  # so that both state and activations matter
        assert dry == pytest.approx(peak, rel=0.1)


@pytest.mark.parametrize("backend", ["megatron", "hf"])
def test_the_checkpoint_is_as_large_as_a_real_one(tmp_path, backend):
    folder = save_model(tmp_path / "model", "qwen3-moe", **SIZES | EXPERTS)
    make_trainer(folder, backend=backend).save(tmp_path / "saved")
    kinds = [open_tensors(kind) for kind in (tmp_path / "saved").iterdir() if kind.is_dir()]
    real = sum(tensor.nbytes for kind in kinds for tensor in kind.values())
    split = Parallelism(tensor=2, pipeline=2, data=2, expert=2, sequence=True)
    split = split if backend == "megatron" else Parallelism(data=8)
    first, *_ = dry_run(make_job(folder, make_batch(), "cpu", backend, parallelism=split))
    assert first.checkpoint_bytes == pytest.approx(real, rel=1e-3)
    assert first.written_bytes < 2 * real / split.ranks
