"""What gathering costs a rank at true size, in the dry run."""

import pytest

from agentic_rl.cluster.config import ClusterConfig
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.dry_run.job import as_batch
from agentic_rl.trainers.dry_run.process import dry_run
from tests.support.true_size import GIB, groups, make_job, save_config

pytestmark = pytest.mark.slow


def sync_of(folder, layout, bucket_bytes, **sizes):
    save_config(folder, "qwen3-30b-a3b", num_attention_heads=64, **sizes)
    options = {"parallelism": layout, "job": {"bucket_bytes": bucket_bytes}}
    return dry_run(make_job(folder, as_batch(groups(1, 1, 16, 4)), **options))[0].phases["sync"]


def test_qwen3_235b_syncs_in_under_a_thousand_collectives(tmp_path):
    layout = Parallelism(tensor=4, pipeline=2, data=16, expert=64, sequence=True)
    sizes = {"hidden_size": 4096, "num_hidden_layers": 94, "moe_intermediate_size": 1536}
    sync = sync_of(tmp_path, layout, ClusterConfig().bucket_bytes, **sizes)
    # The ranks agree once a bucket and twice more. Each rank's shards may also start a broadcast.
    assert 2 * sync.collectives["broadcast_"] + 2 + layout.ranks < 1000
    assert sync.device_bytes < 13 * GIB  # 5.5 of them are its weights


def test_a_layer_of_256_experts_takes_a_few_buckets_of_memory(tmp_path):
    layout, bucket = Parallelism(data=64, expert=64), 2**29
    sizes = {"hidden_size": 7168, "num_experts": 256, "moe_intermediate_size": 2048}  # 21 GiB
    sync = sync_of(tmp_path, layout, bucket, num_hidden_layers=1, vocab_size=1024, **sizes)
    assert sync.device_bytes < 6 * bucket  # its own weights are over one
