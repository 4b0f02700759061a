"""Weight syncs through the simulated NPU's IPC, with both ends in one process."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.jobs import REPOSITORY

SYNCS = """
import json, os, pickle, torch, torch_npu
from unittest.mock import patch
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.weight_sender import WeightSender
from agentic_rl.devices.selection import DEVICES
from agentic_rl.weights.transports import SharedMemory

class Replica:
    async def call(self, method, meta, *address):
        bucket = pickle.loads(pickle.dumps(meta)).receive(receiver)
        loaded.extend(tensor.cpu().tolist() for tensor in bucket.values())

transport, calls, counts = SharedMemory(DEVICES["npu"], 1), torch_npu.sharing.calls, []
patch("agentic_rl.cluster.weight_sender.on_any_rank", lambda flag, device: flag).start()
for broken in ("", "1"):
    os.environ["NPU_DOUBLE_NO_IMPORT"] = broken
    sender = WeightSender([(transport, WorkerGroup([Replica()]))], 0, 1)
    receiver = transport.open_receiver(0)
    for sync in range(3):
        calls.clear()
        loaded, sent = [], [[sync + n / 2] * (40 - n) for n in range(9)]
        sender.send({"w": torch.tensor(values).to("npu")} for values in sent)
        assert loaded == sent
        assert not receiver._opened, "the sampler keeps the trainer's buffer alive"
        counts.append([calls["exports"], calls["imports"]])
print(json.dumps(counts))
"""


@pytest.mark.slow
def test_a_sync_exports_and_imports_once_and_a_failed_import_falls_back_to_the_host(ascend):
    variables = os.environ | ascend | {"PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
    result = subprocess.run(
        [sys.executable, "-c", SYNCS], env=variables, cwd=REPOSITORY, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    # The first sync also has the trials, of one byte each.
    assert json.loads(result.stdout) == [[3, 2], [1, 1], [1, 1], [1, 0], [0, 0], [0, 0]]
    assert result.stderr.count("host's memory") == result.stderr.count("507899") == 1
