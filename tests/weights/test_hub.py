import pytest

from agentic_rl.errors import UserError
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


def test_a_hub_error_without_a_message_is_still_reported(monkeypatch):
    def time_out(*_, **__):
        raise TimeoutError

    monkeypatch.setattr("agentic_rl.weights.hub.snapshot_download", time_out)
    with pytest.raises(UserError, match=r"owner/name is not a folder.*TimeoutError"):
        model_folder("owner/name")


def test_named_templates_are_downloaded(tmp_path, monkeypatch):
    names = ["additional_chat_templates/tool_use.jinja", "config.json", "model_q4/a.safetensors"]
    with modelscope(dict.fromkeys(names, "{}"), tmp_path, monkeypatch):
        folder = model_folder("owner/name", "modelscope")
    assert [(folder / name).exists() for name in names] == [True, True, False]
