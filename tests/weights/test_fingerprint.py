import json
import math
import os

import pytest
import torch

from agentic_rl.weights import fingerprint
from agentic_rl.weights.fingerprint import (
    config_digest,
    mcore_digest,
    tokenizer_digest,
    weights_digest,
)
from agentic_rl.weights.hf_folder import write_weights
from agentic_rl.weights.tokenizer import read_tokenizer
from tests.support.released import released_project


def test_a_faint_lora_merged_into_one_tensor_shows_and_other_shards_do_not(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_WINDOWS", 1)  # as for a model with very many tensors
    torch.manual_seed(0)
    base = {f"layer{n}": (0.02 * torch.randn(512, 512)).bfloat16() for n in range(4)}
    update = 2e-6 * torch.randn(512, 1) @ torch.randn(1, 512)
    merged = base | {"layer2": (base["layer2"].float() + update).bfloat16()}
    assert (merged["layer2"] != base["layer2"]).float().mean() < 0.05
    write_weights(base.items(), tmp_path / "base")
    write_weights(reversed(base.items()), tmp_path / "sharded", shard_bytes=2**19)
    write_weights(merged.items(), tmp_path / "merged")
    one, sharded, other = (weights_digest(tmp_path / n) for n in ("base", "sharded", "merged"))
    assert one == sharded != other


@pytest.mark.slow
def test_a_model_of_470_gb_costs_one_small_read_a_tensor(tmp_path, monkeypatch):
    """Files with holes, of as many tensors as Qwen3-235B-A22B has."""
    shape, files, each = [1536, 4096], 118, 317
    size, names = 2 * math.prod(shape), {}
    for number in range(files):
        header = {
            f"{number}.{n}": {
                "dtype": "BF16",
                "shape": shape,
                "data_offsets": [n * size, (n + 1) * size],
            }
            for n in range(each)
        }
        text = json.dumps(header).encode()
        (file := tmp_path / f"model-{number}.safetensors").write_bytes(
            len(text).to_bytes(8, "little") + text
        )
        os.truncate(file, 8 + len(text) + each * size)
        names |= dict.fromkeys(header, file.name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": names}))
    reads, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: reads.append(args[1]) or pread(*args))
    weights_digest(tmp_path)
    assert files * each * size > 470e9
    assert reads == [4096] * files * each


def test_each_rank_of_a_megatron_checkpoint_counts(tmp_path):
    files = [tmp_path / f"mp_rank_0{rank}/model_optim_rng.pt" for rank in range(2)]
    for file in files:
        file.parent.mkdir()
        file.write_bytes(b"weights")
    before = mcore_digest(tmp_path)
    files[1].write_bytes(b"Weights")
    assert mcore_digest(tmp_path) != before


def test_the_digests_that_runs_have_recorded_stay_valid(tmp_path):
    """Another recipe needs another format of run.json, or every resume would be refused."""
    model = released_project(tmp_path) / "model"
    digests = weights_digest(model), tokenizer_digest(read_tokenizer(model)), config_digest(model)
    assert [digest[:8] for digest in digests] == ["7df32f73", "4f9608d5", "c0d1756f"]
