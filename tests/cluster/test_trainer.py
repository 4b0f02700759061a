from unittest.mock import Mock

import torch
from torch.nn.modules.module import register_module_forward_hook

from agentic_rl.cluster.trainer import LayerBeats
from agentic_rl.runtime import heartbeat


def test_one_micro_batch_beats_in_both_of_its_passes(monkeypatch):
    monkeypatch.setattr(heartbeat, "beat", beat := Mock(return_value=None))
    monkeypatch.setattr("agentic_rl.cluster.trainer._BACKWARD_BEAT_S", 0)
    with register_module_forward_hook(LayerBeats()):
        output = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))(torch.ones(2))
    assert beat.call_count == 3
    output.backward()
    assert beat.call_count == 6
