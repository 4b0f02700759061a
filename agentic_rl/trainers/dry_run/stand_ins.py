"""What stands in for a device, its weight files and the other ranks. It patches for good."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.testing._internal.distributed.fake_pg import _create_fake_pg
from torch.utils._pytree import tree_map_only

from agentic_rl.devices.device import Device
from agentic_rl.devices.megatron_patches import patch_megatron_for_cpu
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.dry_run.ledger import Ledger, Memory


@dataclass(frozen=True)
class DryDevice(Device):
    """Torch's meta device, with the memory and the choices of the one that it stands for."""

    real: Device
    memory: Memory
    room_bytes: int
    ranks: int

    kind = "meta"
    collective_backend = "dry"

    @property
    def is_accelerator(self) -> bool:  # type: ignore[override]
        return self.real.is_accelerator

    @property
    def has_grouped_matmul(self) -> bool:  # type: ignore[override]
        return self.real.has_grouped_matmul

    def memory_bytes(self) -> int:
        return self.room_bytes * self._sharers

    def free_bytes(self) -> int:
        return (self.room_bytes - self.memory.live) * self._sharers

    def synchronize(self) -> None:
        """Nothing runs ahead."""

    def release_cached_memory(self) -> None:
        """Nothing is cached."""

    def shared_buffer(self, size: int) -> Any:
        unread = torch.empty(size, dtype=torch.uint8, device=self.kind)
        return SimpleNamespace(bytes=unread, handle=lambda: None)

    @contextmanager
    def adapting_megatron(self) -> Iterator[None]:
        yield
        patch_megatron_for_cpu(self.kind)

    def _absent(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("a dry run has only a trainer's rank")

    count = describe = separate_group = environment = vllm_arguments = _absent

    @property
    def _sharers(self) -> int:
        """A CPU's ranks each see the whole machine's memory."""
        return 1 if self.is_accelerator else self.ranks


def install(settings: TrainerSettings, ledger: Ledger) -> None:
    # Torch's fake process group, which returns at once, for meta tensors too.
    dist.Backend.register_backend(
        DryDevice.collective_backend,
        _create_fake_pg,
        extended_api=True,
        devices=["cpu", DryDevice.kind],
    )
    _count_resizes(ledger)
    _make_tensors_on_host()
    if not settings.device.is_accelerator:  # attention and the head choose by this
        stand_in("torch.Tensor.is_cpu", True)
    import_module(settings.backend.dry_run_module).install(settings.parallelism)


def stand_in(name: str, value: object) -> None:
    """Replaces it for good. That fails if a library has renamed it, so none is missed silently."""
    patch(name, value).start()


def _count_resizes(ledger: Ledger) -> None:
    """Counts the resizing of storages by offloading and FSDP, which no dispatch mode sees."""
    resize = UntypedStorage.resize_

    def counted(storage: UntypedStorage, size: int) -> None:
        resize(storage, size)
        ledger.note(storage)

    stand_in("torch.UntypedStorage.resize_", counted)


def _make_tensors_on_host() -> None:
    """`torch.tensor` hides from dispatch modes what it reads, and what it puts on the device."""
    make = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> Tensor:
        on_host = make(tree_map_only(Tensor, Tensor.tolist, data), device="cpu", **options)
        return on_host.to(device or make(()).device)

    stand_in("torch.tensor", tensor)
