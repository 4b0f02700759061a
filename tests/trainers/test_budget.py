"""The estimate that sizes micro-batches, against dry runs of the real trainers."""

import pytest
from transformers import AutoConfig

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.budget import peaks_of_a_pass
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from tests.support.true_size import GIB, groups, make_job, save_config

pytestmark = pytest.mark.slow
HF = {"backend": "hf", "parallelism": Parallelism(data=2)}
EIGHT_WAYS = Parallelism(tensor=8, data=4, expert=32, sequence=True)
CASES = {
    "tensor": ("qwen2.5-7b", {"parallelism": Parallelism(tensor=2, sequence=True)}),
    "context": ("qwen3-32b", {"parallelism": Parallelism(tensor=4, context=4, sequence=True)}),
    "pipeline": ("qwen3-8b", {"parallelism": Parallelism(pipeline=2, virtual_pipeline=2)}),
    "experts": ("qwen3-30b-a3b", {"parallelism": Parallelism(data=8, expert=8)}),
    "latent": ("deepseek-v3", {"parallelism": EIGHT_WAYS}),
    "fsdp": ("qwen2.5-7b", HF),
    "lora": ("qwen3-8b", HF | {"lora_rank": 32, "lora_alpha": 32}),
    "megatron lora": (
        "qwen2.5-7b",
        {"parallelism": Parallelism(tensor=2, sequence=True), "lora_rank": 128},
    ),
    "delta net": ("qwen3.5-9b", HF),
    "fsdp experts": ("qwen3-30b-a3b", HF | {"device": "cuda"}),
}


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_estimate_is_close_to_a_dry_runs_peak(tmp_path, case, recompute):
    model, options = CASES[case]
    changes = {"num_experts": 16} if "a3b" in model else {}
    changes |= {"first_k_dense_replace": 1} if case == "latent" else {}
    changes["vocab_size"] = 16384 * options["parallelism"].tensor
    folder = save_config(tmp_path, model, num_hidden_layers=4, **changes)
    length = 32768
    job = make_job(
        folder,
        as_batch(groups(4, 2, length // 2, length // 4)),
        job={"is_sample": True, "expert_load": 1.5, "room_bytes": 2**50},
        recompute=recompute,
        micro_batch_tokens=length,
        **options,
    )
    stages = dry_run(job)
    used = max(stage.phases["train"].device_bytes - stage.state_bytes for stage in stages)
    peaks = peaks_of_a_pass(folder, job.settings, recompute=recompute)
    estimate = max(peak.bytes_at(stages[0].micro_batch_tokens) for peak in peaks)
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


def test_a_short_pass_of_a_whole_model_needs_what_fsdp_gathers(tmp_path):
    options = {"backend": "hf", "parallelism": Parallelism(data=4), "job": {"is_sample": True}}
    job = make_job(save_config(tmp_path, "qwen3-8b"), as_batch(groups(1, 2, 64, 64)), **options)
    [report] = dry_run(job)
    peaks = peaks_of_a_pass(tmp_path, job.settings, recompute=False)
    estimate = max(peak.bytes_at(report.micro_batch_tokens) for peak in peaks)
    assert 0.95 <= estimate / (report.phases["train"].device_bytes - report.state_bytes) <= 1.3


@pytest.mark.parametrize(
    ("family", "sizes", "rows", "length"),
    [
        ("gemma2", {}, 1, 3500),
        ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, 8, 1536),
        ("glm4_moe", {"num_hidden_layers": 8, "n_routed_experts": 16}, 16, 1024),
        ("qwen3_5_text", {}, 16, 1024),
    ],
)
def test_other_families_fit_with_default_settings(tmp_path, family, sizes, rows, length):
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    job = make_job(
        tmp_path,
        as_batch(groups(1, rows, length // 2, length // 2)),
        "cuda",
        "hf",
        job={"is_sample": True},
        parallelism=Parallelism(data=8),
        lora_rank=16 if family == "gpt_oss" else None,
    )
    [report] = dry_run(job)
    print(f"{family}: {report.phases['train'].device_bytes / GIB:.1f} GiB")
    assert report.phases["train"].device_bytes < 0.95 * job.room_bytes
