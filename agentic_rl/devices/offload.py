"""Taking tensors' memory off their device, and putting it back."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

from agentic_rl.runtime import heartbeat


class Offload:
    """Only storages shrink and grow, so every view of them is valid again after `restore`.

    Until then, computing with such a tensor is a memory fault: go through `readable`.
    On a CPU the host copy is a second allocation, so that the same code runs there.
    """

    def __init__(self) -> None:
        self._absent_bytes: dict[UntypedStorage, int] = {}
        self._on_host: dict[UntypedStorage, UntypedStorage] = {}  # reused from step to step

    def move_to_host(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._absent_bytes:
                if storage not in self._on_host:
                    on_host = torch.empty(storage.nbytes(), dtype=torch.uint8)
                    self._on_host[storage] = on_host.untyped_storage()
                self._on_host[storage].copy_(storage)
                self._free(storage)

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Frees the tensors' memory without a copy, so they come back uninitialised."""
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in self._absent_bytes:
                self._on_host.pop(storage, None)
                self._free(storage)

    def restore(self) -> None:
        for storage, size in self._absent_bytes.items():
            storage.resize_(size)
            if storage in self._on_host:
                storage.copy_(self._on_host[storage])
                heartbeat.beat()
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
