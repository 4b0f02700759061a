import sys
from importlib import import_module
from unittest import mock

import pytest

from agentic_rl.devices.npu.mindspeed import load_mindspeed


def test_it_refuses_to_come_after_megatron(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", object())
    with pytest.raises(RuntimeError, match="before MindSpeed"):
        load_mindspeed()


def test_its_search_of_all_modules_spares_transformers_aliases(tmp_path, monkeypatch):
    (tmp_path / "mindspeed").mkdir()
    (tmp_path / "mindspeed/megatron_adaptor.py").write_text("import sys; seen = set(sys.modules)")
    monkeypatch.syspath_prepend(tmp_path)
    alias = "transformers.models.aria.image_processing_aria_fast"
    import_module("transformers.processing_utils")  # or the patch would unload it again
    with mock.patch.dict(sys.modules, {alias: sys}):
        sys.modules.pop("megatron.core", None)
        load_mindspeed()
        assert alias in sys.modules.keys() - sys.modules["mindspeed.megatron_adaptor"].seen
