"""Device memory for another process. A handle here is a file with a copy of the bytes."""

import os
import tempfile

import torch

from torch_npu import npu

_copy = None  # only the latest, as a sender keeps one buffer


def reduce_tensor(tensor):
    global _copy
    if os.environ.get("NPU_DOUBLE_OLD_DRIVER"):
        raise RuntimeError("AclrtIpcMemGetExportKey, error code is 207000\nfeature not supported")
    assert not npu.memory.is_expandable(tensor), "an expandable segment cannot be shared"
    _copy = tempfile.NamedTemporaryFile()  # noqa: SIM115
    torch.save(tensor.cpu(), _copy.name)
    senders_index = -1
    return _rebuild, (_copy.name, npu.visible_chips()[0], *[None] * 4, senders_index)


def _rebuild(file, chip, *arguments):
    assert arguments[4] == npu.current_device(), "the receiver must give its own index"
    own_chip = npu.visible_chips()[int(os.environ.get("NPU_DOUBLE_LOCAL_RANK", 0))]
    assert chip == own_chip, f"chip {own_chip} cannot map the memory of chip {chip}"
    return torch.load(file).to("npu")
