"""Taking tensors' memory off their device, and putting it back."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from agentic_rl.runtime import heartbeat

_NEGLIGIBLE_BYTES = 2**20


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room on the host. For an accelerator it is pinned, so that copies need not block.

    torch rounds pinned memory up to a power of two, so it is not if that would add over a third.
    """
    wanted = size * dtype.itemsize
    waste = 2 ** (wanted - 1).bit_length() - wanted
    is_worth_it = waste <= max(wanted // 3, _NEGLIGIBLE_BYTES)
    return torch.empty(size, dtype=dtype, pin_memory=is_worth_it and _is_accelerator(device))


class Offload:
    """Takes tensors off a device, and puts them back.

    Only storages shrink and grow, so every view of them is valid again after `restore`.

    Until then, computing with such a tensor is a memory fault: go through `readable`.
    On a CPU the host copy is a second allocation, so that the same code runs there.
    """

    def __init__(self) -> None:
        self._absent_bytes: dict[UntypedStorage, int] = {}
        self._on_host: dict[UntypedStorage, UntypedStorage] = {}  # reused from step to step
        self._frozen: dict[UntypedStorage, bool] = {}  # whether the host has its values

    def freeze(self, tensors: Iterable[Tensor]) -> None:
        """Promises that their storages stay as they are now, so the host needs one copy only."""
        self._frozen |= {tensor.untyped_storage(): False for tensor in tensors}

    def move_to_host(self, tensors: Iterable[Tensor]) -> None:
        storages = dict.fromkeys(tensor.untyped_storage() for tensor in tensors)
        present = [storage for storage in storages if storage not in self._absent_bytes]
        outdated = [storage for storage in present if not self._frozen.get(storage)]
        for storage in outdated:
            if storage not in self._on_host:
                on_host = host_buffer(storage.nbytes(), torch.uint8, storage.device)
                self._on_host[storage] = on_host.untyped_storage()
            self._on_host[storage].copy_(storage, non_blocking=True)
            if storage in self._frozen:
                self._frozen[storage] = True
            if not _is_accelerator(storage.device):  # it is done, and a CPU has no room for both
                self._free(storage)
            heartbeat.beat()
        _wait_for_copies(outdated)
        for storage in present:
            if storage not in self._absent_bytes:
                self._free(storage)

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Frees the tensors' memory without a copy, so they come back uninitialised."""
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._absent_bytes:
                self._on_host.pop(storage, None)
                self._frozen.pop(storage, None)
                self._free(storage)

    def restore(self) -> None:
        for storage, size in self._absent_bytes.items():
            storage.resize_(size)
            if storage in self._on_host:
                storage.copy_(self._on_host[storage], non_blocking=True)
                heartbeat.beat()
        _wait_for_copies(self._absent_bytes)
        self._absent_bytes.clear()

    def readable(self, tensor: Tensor) -> Tensor:
        """The tensor's values on its device, wherever its storage is now."""
        return self.current(tensor).to(tensor.device)

    def current(self, tensor: Tensor) -> Tensor:
        """A view of the tensor's values where they are now, on its device or on the host."""
        if (storage := tensor.untyped_storage()) not in self._absent_bytes:
            return tensor.detach()
        on_host = torch.empty(0, dtype=tensor.dtype)
        on_host.set_(self._on_host[storage], tensor.storage_offset(), tensor.shape, tensor.stride())
        return on_host

    def _free(self, storage: UntypedStorage) -> None:
        self._absent_bytes[storage] = storage.nbytes()
        storage.resize_(0)
        heartbeat.beat()


def _is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def _wait_for_copies(storages: Iterable[UntypedStorage]) -> None:
    for device in filter(_is_accelerator, {storage.device for storage in storages}):
        torch.get_device_module(device.type).synchronize()
