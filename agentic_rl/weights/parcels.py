"""A bucket of weights on its way to a sampler: the bytes in one buffer, and a note about them."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor


class Outlet(Protocol):
    """A trainer rank's end of a transport."""

    def buffer(self, size: int) -> Tensor:
        """Bytes to fill. Ask only once the last parcel has been loaded."""
        ...

    def send(self, buffer: Tensor) -> Any:
        """Return at once, with what an inlet needs to get the bytes."""
        ...

    def release(self) -> None:
        """Free the buffer until the next sync."""
        ...


class Inlet(Protocol):
    """A sampler device's end of a transport."""

    def receive(self, size: int, ticket: Any) -> Tensor: ...


@dataclass(frozen=True)
class Parcel:
    """Says what is in the buffer. It holds no weights itself, so it may pass through Ray."""

    shapes: dict[str, torch.Size]
    dtype: torch.dtype
    ticket: Any = None  # a broadcast needs none

    @classmethod
    def about(cls, bucket: dict[str, Tensor]) -> "Parcel":
        [dtype] = {tensor.dtype for tensor in bucket.values()}
        return cls({name: tensor.shape for name, tensor in bucket.items()}, dtype)

    @classmethod
    def send(cls, bucket: dict[str, Tensor], outlet: Outlet) -> "Parcel":
        parcel = cls.about(bucket)
        buffer = outlet.buffer(sum(tensor.nbytes for tensor in bucket.values()))
        for name, place in _carve(buffer.view(parcel.dtype), parcel.shapes).items():
            place.copy_(bucket[name])
        return replace(parcel, ticket=outlet.send(buffer))

    def receive(self, inlet: Inlet) -> dict[str, Tensor]:
        """Views of the transport's buffer, which the next parcel may overwrite."""
        size = sum(shape.numel() for shape in self.shapes.values()) * self.dtype.itemsize
        return _carve(inlet.receive(size, self.ticket).view(self.dtype), self.shapes)


def _carve(flat: Tensor, shapes: dict[str, torch.Size]) -> dict[str, Tensor]:
    parts = flat.split([shape.numel() for shape in shapes.values()])
    return {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
