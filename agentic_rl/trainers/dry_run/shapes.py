"""Running operators on meta tensors, and keeping the values that follow from the batch alone.

Each is kept as the calls that would compute it, which are made only if the host reads the tensor.

Most of torch's meta kernels are written in Python, and a model's layers repeat the same calls.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload

_META, _CPU = torch.device("meta"), torch.device("cpu")


class Geometry(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Geometry":
        return cls(tensor.shape, tensor.stride(), tensor.dtype)

    def empty(self, device: torch.device = _META) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=device)


class Call(NamedTuple):
    """Equal calls have equal results, so a value that every layer needs is computed once."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...] = ()

    def result(self) -> Any:
        return self.function(*_real(self.args), **dict(_real(self.kwargs)))


class _Source(NamedTuple):
    """What filled a storage."""

    call: Call
    output: int  # which of the call's results
    geometry: Geometry


class _View(NamedTuple):
    source: _Source
    geometry: Geometry
    offset: int


class Values:
    def __init__(self) -> None:
        self._sources: WeakKeyDictionary[UntypedStorage, _Source] = WeakKeyDictionary()

    def knows(self, tensor: Tensor) -> bool:
        """Of the host's tensors only integers count: the others may stand for device results."""
        if not tensor.is_meta:
            return not tensor.is_floating_point()
        source = self._sources.get(tensor.untyped_storage())
        return source is not None and source.geometry.dtype == tensor.dtype

    def call(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Call:
        """The same call on the host, where a tensor that is not known is taken to be zeros."""
        return Call(function, self._described(args), self._described(tuple(kwargs.items())))

    def set(self, tensor: Tensor, call: Call, output: int = 0) -> None:
        """The tensor must cover its whole storage."""
        self._sources[tensor.untyped_storage()] = _Source(call, output, Geometry.of(tensor))

    def forget(self, tensor: Tensor) -> None:
        self._sources.pop(tensor.untyped_storage(), None)

    def read(self, tensor: Tensor) -> Tensor:
        return _real(self._described(tensor))

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_meta:
            geometry = Geometry.of(value)
            if not self.knows(value):
                return Call(torch.zeros, (value.shape,), (("dtype", value.dtype),))
            source = self._sources[value.untyped_storage()]
            return _View(source, geometry, int(value.storage_offset()))
        if isinstance(value, list | tuple):
            return tuple(map(self._described, value))
        return _CPU if isinstance(value, torch.device) else value


def _real(value: Any) -> Any:
    if isinstance(value, Call):
        return value.result()
    if isinstance(value, _View):
        shape, stride, _ = value.geometry
        return _contents(value.source).as_strided(shape, stride, value.offset)
    return tuple(map(_real, value)) if isinstance(value, tuple) else value


@functools.lru_cache(maxsize=256)
def _contents(source: _Source) -> Tensor:
    result = source.call.result()
    own = result if isinstance(result, Tensor) else result[source.output]
    return source.geometry.empty(_CPU).copy_(own)


class ShapeCache:
    def __init__(self) -> None:
        self._results: dict[Any, Any] = {}

    def run(
        self, operator: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        """`inputs` are the tensors among the arguments."""
        key = operator, _signature(args), _signature(tuple(kwargs.items()))
        if key in self._results:
            return _rebuilt(self._results[key], inputs)
        before = list(map(Geometry.of, inputs))
        result = operator(*args, **kwargs)
        storages = {tensor.untyped_storage() for tensor in inputs}
        is_view = any(
            output.untyped_storage() in storages and _place(output, inputs) is None
            for output in tensors_in(result)
        )
        if not is_view and before == list(map(Geometry.of, inputs)):  # `out=` may resize
            self._results[key] = _recipe(result, inputs)
        return result


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in value if isinstance(value, list | tuple) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, list | tuple):
            found += tensors_in(item)
    return found


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value, type(value)  # 1 equals 1.0, but gives another dtype


class _Input(int):
    """The place among the inputs of a result that is one of them."""


def _place(output: Tensor, inputs: list[Tensor]) -> _Input | None:
    return next((_Input(n) for n, tensor in enumerate(inputs) if tensor is output), None)


def _recipe(result: Any, inputs: list[Tensor]) -> Any:
    if isinstance(result, Tensor):
        place = _place(result, inputs)
        return Geometry.of(result) if place is None else place
    if isinstance(result, list | tuple):
        return [_recipe(item, inputs) for item in result]
    return result


def _rebuilt(recipe: Any, inputs: list[Tensor]) -> Any:
    if isinstance(recipe, Geometry):
        return recipe.empty()
    if isinstance(recipe, list):
        return tuple(_rebuilt(item, inputs) for item in recipe)
    return inputs[recipe] if isinstance(recipe, _Input) else recipe
