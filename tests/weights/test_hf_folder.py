import pytest
import torch

from agentic_rl.errors import UserError
from agentic_rl.weights.hf_folder import WeightFiles, copy_model_files, write_weights
from tests.support import reference


def test_shards_load_in_transformers_and_here(tiny, tmp_path):
    weights = dict(WeightFiles(tiny("qwen2")))
    write_weights(weights.items(), tmp_path, shard_bytes=20_000)
    copy_model_files(tiny("qwen2"), tmp_path, torch.float32)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    torch.testing.assert_close(dict(reference.load(tmp_path).state_dict()), weights, atol=0, rtol=0)
    torch.testing.assert_close(dict(WeightFiles(tmp_path)), weights, atol=0, rtol=0)


def test_missing_or_truncated_weights_are_named(tiny, tmp_path):
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        WeightFiles(tmp_path)
    for index in ('{"weight_map": {"a', "{}"):
        (tmp_path / "model.safetensors.index.json").write_text(index)
        with pytest.raises(UserError, match=r"index\.json cannot be read"):
            WeightFiles(tmp_path)
    (tmp_path / "model.safetensors").write_bytes((tiny() / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        WeightFiles(tmp_path)
