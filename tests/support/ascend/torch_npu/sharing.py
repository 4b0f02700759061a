"""Device memory for another process. A handle here is a file with a copy of the bytes."""

import os
import tempfile
from pathlib import Path

import torch

from torch_npu import npu

_copies = []  # a receiver empties the one that it opens


def reduce_tensor(tensor):
    if os.environ.get("NPU_DOUBLE_OLD_DRIVER"):
        raise RuntimeError("AclrtIpcMemGetExportKey, error code is 207000\nfeature not supported")
    assert not npu.memory.is_expandable(tensor), "an expandable segment cannot be shared"
    _copies[:] = [copy for copy in _copies if Path(copy.name).stat().st_size]
    assert len(_copies) < 2, "a handle that is never opened leaks its memory"
    _copies.append(copy := tempfile.NamedTemporaryFile())  # noqa: SIM115
    torch.save(tensor.cpu(), copy.name)
    senders_index = -1
    return _rebuild, (copy.name, npu.visible_chips()[0], *[None] * 4, senders_index)


def _rebuild(file, chip, *arguments):
    assert arguments[4] == npu.current_device(), "the receiver must give its own index"
    own_chip = npu.visible_chips()[int(os.environ.get("NPU_DOUBLE_LOCAL_RANK", 0))]
    assert chip == own_chip, f"chip {own_chip} cannot map the memory of chip {chip}"
    tensor = torch.load(file)
    os.truncate(file, 0)
    return tensor.to("npu")
