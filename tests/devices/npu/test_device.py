"""Whole jobs on the simulated NPU, whose doubles raise at each of the real one's traps."""

import pytest
import yaml

from tests.support.jobs import read_lines, run, write_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_vllm")]

# As other frameworks' guides have their users set them.
SHELL = {
    "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True,page_size:1g",
    "RANK_TABLE_FILE": "/job/hccl.json",
    "TASK_QUEUE_ENABLE": "2",
    "VLLM_ASCEND_ENABLE_NZ": "2",
    "VLLM_ASCEND_ENABLE_FUSED_MC2": "1",
    "RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES": "true",
}


def npu_job(folder, model, **cluster):
    return write_job(
        folder,
        model,
        cluster={"device": "npu", "sync_bucket_mib": 0.05} | cluster,
        data={"eval": None},
        run={"steps": 3},
    )


def test_experts_train_through_several_sleeps_and_syncs(tiny, tmp_path, ascend):
    layout = ["trainer.expert_parallel=2", "rollout.tensor_parallel=2", "model.dtype=float32"]
    job = npu_job(tmp_path, tiny("qwen3-moe"))

    result = run(job, *layout, "algorithm.kl_coef=0.01", "run.profile_step=2", **ascend, **SHELL)

    assert "host's memory" not in result.stderr
    assert (
        yaml.safe_load((tmp_path / "run/config.yaml").read_text())["rollout"]["backend"] == "vllm"
    )
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert len(steps) == 3
    assert len(list(tmp_path.glob("run/traces/*_ascend_pt/trace_view.json"))) == 2
    for step in steps:
        assert step["logprob_gap/max"] < 1e-3 < step["policy/grad_norm"]


def test_a_deep_sleep_that_changes_the_model_is_refused(tiny, tmp_path, ascend):
    job = npu_job(tmp_path, tiny(), devices=1, sync_via_host=True)
    result = run(job, "rollout.sleep_level=2", status=1, NPU_DOUBLE_BAD_DEEP_SLEEP="1", **ascend)
    assert "level 2 moves a log-prob" in result.stderr
    assert not (tmp_path / "run/metrics.jsonl").exists()
