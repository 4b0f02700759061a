"""Running an operator on meta tensors, once for each combination of shapes.

Most of torch's meta kernels are written in Python, and a model's layers repeat the same calls.
"""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from agentic_rl.trainers.dry_run.values import Geometry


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
