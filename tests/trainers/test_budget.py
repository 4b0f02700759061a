"""The estimate that sizes micro-batches, against dry runs of the real trainers."""

import pytest

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.budget import peaks_of_a_pass
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.trainers.dry_run.sample import as_batch, groups
from agentic_rl.trainers.settings import LoraSettings
from tests.support.true_size import GIB, make_job, save_config

pytestmark = pytest.mark.slow
HF = {"backend": "hf", "parallelism": Parallelism(data=2)}
CASES = {
    "tensor": ("qwen2.5-7b", {"parallelism": Parallelism(tensor=2, sequence=True)}),
    "context": ("qwen3-32b", {"parallelism": Parallelism(tensor=4, context=4, sequence=True)}),
    "pipeline": ("qwen3-8b", {"parallelism": Parallelism(pipeline=2, virtual_pipeline=2)}),
    "experts": ("qwen3-30b-a3b", {"parallelism": Parallelism(data=8, expert=8)}),
    "fsdp": ("qwen2.5-7b", HF),
    "lora": ("qwen3-8b", HF | {"lora": LoraSettings(32, 32)}),
    "fsdp experts": ("qwen3-30b-a3b", HF | {"device": "cuda"}),
    "whole logits": ("gemma2-2b", HF),
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_close_to_a_dry_runs_peak(tmp_path, case, recompute):
    model, options = CASES[case]
    changes = {"num_experts": 16} if "a3b" in model else {}
    changes["vocab_size"] = 16384 * options["parallelism"].tensor
    folder = save_config(tmp_path, model, num_hidden_layers=4, **changes)
    length = 512 if "gemma" in model else 32768  # its unfused scores grow with the square
    job = make_job(
        folder,
        as_batch(groups(4, 2, length // 2, length // 4)),
        job={"is_sample": True, "expert_load": 1.5, "room_bytes": 2**50},
        recompute=recompute,
        micro_batch_tokens=max(length, 1536),
        **options,
    )
    stages, settings = dry_run(job), (job.settings.compute, job.settings.backend)
    used = max(stage.phases["train"].device_bytes - stage.state_bytes for stage in stages)
    peaks = peaks_of_a_pass(folder, *settings, recompute=recompute)
    estimate = max(peak.fixed + stages[0].micro_batch_tokens * peak.per_token for peak in peaks)
    print(f"{case}, recompute {recompute}: {estimate / used:.2f} of {used / GIB:.1f} GiB")
    assert 0.95 <= estimate / used <= 1.3


@pytest.mark.parametrize(("case", "gib", "recompute"), [("tensor", 20, True), ("fsdp", 48, False)])
def test_micro_batches_that_grow_to_their_limit_fit(tmp_path, case, gib, recompute):
    model, options = CASES[case]
    folder = save_config(tmp_path, model, num_hidden_layers=4, vocab_size=16384)
    room = {"is_sample": True, "room_bytes": gib * GIB}
    batch = as_batch(groups(1, 600, 12000, 200))
    [report] = dry_run(make_job(folder, batch, job=room, recompute=recompute, **options))
    free = room["room_bytes"] - report.state_bytes
    assert 0.5 * free < report.phases["train"].device_bytes - report.state_bytes < 0.9 * free
