"""Device memory for another process. An export moves it into a file that both of them map."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import torch

from torch_npu import npu

calls = Counter()  # of this process: exports and imports
_exports, _mappings = [], []


def reduce_tensor(tensor):
    if os.environ.get("NPU_DOUBLE_OLD_DRIVER"):
        raise RuntimeError("AclrtIpcMemGetExportKey, error code is 207000\nfeature not supported")
    assert not npu.memory.is_expandable(tensor), "an expandable segment cannot be shared"
    _exports[:] = [file for file in _exports if Path(file.name).stat().st_size]
    unopened = sum(Path(file.name).stat().st_size > 1 for file in _exports)  # but for trials
    assert not unopened, "a handle that is never opened leaks its memory"
    _exports.append(file := tempfile.NamedTemporaryFile())  # noqa: SIM115
    file.truncate(tensor.nbytes)
    tensor.set_(_mapped(file.name).copy_(tensor).untyped_storage())
    calls["exports"] += 1
    senders_index = -1
    return _rebuild, (file.name, npu.visible_chips()[0], *[None] * 4, senders_index)


def _rebuild(file, chip, *arguments):
    if os.environ.get("NPU_DOUBLE_NO_IMPORT"):
        raise RuntimeError("AclrtIpcMemImportByKey, error code is 507899\ndriver error")
    assert arguments[4] == npu.current_device(), "the receiver must give its own index"
    own_chip = npu.visible_chips()[int(os.environ.get("NPU_DOUBLE_LOCAL_RANK", 0))]
    assert chip == own_chip, f"chip {own_chip} cannot map the memory of chip {chip}"
    tensor = _mapped(file)
    Path(file).unlink()  # a handle opens once
    Path(file).touch()
    calls["imports"] += 1
    return tensor


def _mapped(file):
    size = Path(file).stat().st_size
    assert size, "a handle can be opened only once"
    _mappings.append(pages := torch.from_file(file, True, size, dtype=torch.uint8, device="cpu"))
    tensor = torch.empty(0, dtype=torch.uint8, device="npu")
    storage = torch._C._construct_storage_from_data_pointer(pages.data_ptr(), tensor.device, size)
    return tensor.set_(storage)
