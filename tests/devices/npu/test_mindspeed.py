import sys

import pytest

from agentic_rl.devices.npu.mindspeed import load_mindspeed


def test_it_refuses_to_come_after_megatron(monkeypatch):
    monkeypatch.setitem(sys.modules, "megatron.core", object())
    with pytest.raises(RuntimeError, match="before MindSpeed"):
        load_mindspeed()
