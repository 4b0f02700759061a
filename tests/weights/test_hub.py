import pytest

from agentic_rl.weights.hub import model_folder
from tests.support.modelscope import modelscope


@pytest.mark.parametrize("with_weights", [True, False])
def test_modelscope_gives_only_the_files_that_are_needed(tmp_path, monkeypatch, with_weights):
    names = (
        "config.json",
        "model.safetensors",
        "modeling.py",
        "pytorch_model.bin",
        "onnx/config.json",
    )
    with modelscope(dict.fromkeys(names, "{}"), tmp_path, monkeypatch):
        folder = model_folder("owner/name", "modelscope", with_weights=with_weights)
    assert sorted(file.name for file in folder.glob("[!.]*")) == list(names[: 1 + with_weights])
