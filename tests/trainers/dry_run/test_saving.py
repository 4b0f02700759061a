import pytest

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from tests.support.true_size import groups, make_job, save_config

QWEN3_235B = {"hidden_size": 4096, "num_attention_heads": 64, "moe_intermediate_size": 1536}
LAYOUTS = {
    "megatron": Parallelism(tensor=4, pipeline=2, data=16, expert=32, sequence=True),
    "hf": Parallelism(data=128),
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", LAYOUTS)
def test_a_rank_saves_its_share_with_no_collective_and_no_device_memory(tmp_path, backend):
    folder = save_config(tmp_path, "qwen3-30b-a3b", num_hidden_layers=2, **QWEN3_235B)
    batch = as_batch(groups(1, 1, 64, 8))
    for stage in dry_run(make_job(folder, batch, backend=backend, parallelism=LAYOUTS[backend])):
        save, idle = stage.phases["save"], stage.phases["rollout"]
        assert stage.written_bytes == pytest.approx(stage.checkpoint_bytes / 128, rel=0.1)
        assert not save.collectives
        assert save.device_bytes == idle.device_bytes
        assert save.host_bytes - idle.host_bytes == pytest.approx(stage.written_bytes, rel=1e-2)
