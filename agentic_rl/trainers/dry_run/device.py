"""The device and the process group of a dry run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import _create_fake_pg

from agentic_rl.devices.device import Device
from agentic_rl.devices.megatron_cpu import patch_megatron_for_cpu
from agentic_rl.trainers.dry_run.ledger import Memory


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
        return _Buffer(torch.empty(size, dtype=torch.uint8, device=self.kind))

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


@dataclass(frozen=True)
class _Buffer:
    bytes: torch.Tensor

    def handle(self) -> None:
        """Nobody reads it."""


def register_backend() -> None:
    """Torch's fake process group, which returns at once, for meta tensors too."""

    dist.Backend.register_backend(
        DryDevice.collective_backend,
        _create_fake_pg,
        extended_api=True,
        devices=["cpu", DryDevice.kind],
    )
