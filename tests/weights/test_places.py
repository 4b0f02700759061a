import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from agentic_rl.errors import UserError
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.places import check_weights, find_places
from tests.support.folders import edit, edit_weights
from tests.support.tiny import FAMILIES, OTHERS

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS, "vision"])
def test_what_transformers_saves_is_accepted(tiny, family):
    files = WeightFiles(tiny(family))
    check_weights(files)
    places = find_places(files)
    assert all(places.of(name).targets for name in files.keys() - places.fixed)


# The second is unknown to Megatron, so transformers' own rules place its tensors.
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"lacks 1 tensor.*{UP}"),
        (
            {UP: torch.zeros(4, 32)},
            rf"{UP} has shape \[4, 32\], but config.json implies \[48, 32\]",
        ),
        ({UP: torch.zeros(48, 32, dtype=torch.float8_e4m3fn)}, f"quantized weights, such as {UP}"),
        ({"lm_head.weight": torch.zeros(330, 32)}, "values differ.*tie_word_embeddings"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_named(model_copy, model_type, changes, message):
    edit(model_copy / "config.json", model_type=model_type)
    check_weights(WeightFiles(model_copy))
    edit_weights(model_copy, changes)
    with pytest.raises(UserError, match=message):
        check_weights(WeightFiles(model_copy))


def test_an_untied_head_must_be_stored(model_copy):
    edit(model_copy / "config.json", tie_word_embeddings=False)
    with pytest.raises(UserError, match=r"lacks 1 tensor.*lm_head"):
        check_weights(WeightFiles(model_copy))


def test_old_shards_beside_a_single_file_are_found(model_copy):
    save_file(tensors := load_file(model_copy / "model.safetensors"), model_copy / "a.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "a.safetensors")}
    (model_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    assert WeightFiles(model_copy).strays() == [model_copy / "a.safetensors"]
    (model_copy / "model.safetensors").unlink()
    (model_copy / "consolidated.safetensors").touch()
    assert WeightFiles(model_copy).strays() == []
