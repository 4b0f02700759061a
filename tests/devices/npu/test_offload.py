"""Offloading on the simulated NPU, where a copy that does not block ends only at the next wait."""

import subprocess
import sys
from os import environ

import pytest

_PROGRAM = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from agentic_rl.devices.offload import Offload

pinned, queued, events = set(), [], []

class Asynchronous(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.copy_.default:
            on_host = args[0] if args[0].is_cpu else args[1]
            assert args[2:] == (True,) and on_host.data_ptr() in pinned, "it would block"
            events.append("out" if args[0].is_cpu else "in")
            queued.append(args[:2])
            return args[0]
        result = operator(*args, **kwargs)
        if kwargs.get("pin_memory"):
            pinned.add(result.data_ptr())
        return result

def synchronize():
    events.append("wait")
    with torch.utils._python_dispatch._disable_current_modes():
        while queued:
            torch.Tensor.copy_(*queued.pop(0))  # the double refuses a storage that was freed

torch.npu.synchronize = synchronize
memory, tensors = Offload(), [torch.full((4,), n, device="npu") for n in (1.0, 2.0, 3.0)]
memory.freeze(tensors[2:])
for step in (1, 2):
    tensors[0] += 10
    with Asynchronous():
        memory.move_to_host(tensors)
        assert not any(tensor.untyped_storage().nbytes() for tensor in tensors)
    assert [memory.current(tensor)[0] for tensor in tensors] == [1 + 10 * step, 2, 3]
    with Asynchronous():
        memory.restore()
    assert [tensor.cpu()[0] for tensor in tensors] == [1 + 10 * step, 2, 3]
print(len(pinned), *events)
"""


@pytest.mark.slow
def test_copies_are_pinned_wait_once_and_skip_what_is_frozen(ascend):
    command = [sys.executable, "-c", _PROGRAM]
    result = subprocess.run(command, env=environ | ascend, capture_output=True, text=True)
    expected = "3 out out out wait in in in wait out out wait in in in wait\n"
    assert result.stdout == expected, result.stderr
