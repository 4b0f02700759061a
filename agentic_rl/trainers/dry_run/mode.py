"""The dispatch mode under which the meta device behaves as a real one, and is counted."""

import functools
import inspect
import math
import mmap
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from agentic_rl.trainers.dry_run.job import CannotRunDryError
from agentic_rl.trainers.dry_run.ledger import Ledger
from agentic_rl.trainers.dry_run.shapes import Call, Geometry, ShapeCache, Values, tensors_in

aten = torch.ops.aten
_PLAIN = frozenset({Tensor, torch.nn.Parameter})
_COPIED_BY_GLOO = ("allgather", "reduce_scatter")  # which works on a copy of the whole tensor
_MAP_NORESERVE = 0x4000  # Linux's, which Python names only from 3.13 on
_MAPPED_BYTES = 2**16  # and more


class DryMode(TorchDispatchMode):
    def __init__(self, ledger: Ledger, expert_load: float = 1.0, *, is_gloo: bool = False) -> None:
        super().__init__()
        self._ledger, self._expert_load, self._is_gloo = ledger, expert_load, is_gloo
        self._shapes, self._values = ShapeCache(), Values()
        self._sized_by_data: dict[Call, Geometry] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, and its guard would slow every operator

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # DTensor works out its results' shapes on fake tensors of the whole size.
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return operator(*args, **kwargs)
        if not _PLAIN.issuperset(types):  # a DTensor comes back with its local tensors
            return NotImplemented
        if operator.is_view:
            return operator(*args, **kwargs)
        result = self._run(operator, args, kwargs)
        for tensor in tensors_in(result):
            self._ledger.note(tensor.untyped_storage())
        return result

    def _run(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        inputs, target = tensors_in((args, tuple(kwargs.values()))), kwargs.get("device")
        is_to_device = target is not None and target.type == "meta"
        if not is_to_device and not any(tensor.is_meta for tensor in inputs):
            if operator is aten.empty.memory_format:
                return _untouched(args[0], kwargs.get("dtype") or torch.get_default_dtype())
            return operator(*args, **kwargs)
        if "c10d" in operator.namespace:
            return self._communicate(operator, args, kwargs)
        if operator in (aten._local_scalar_dense.default, aten.equal.default):
            return operator(*map(self._read, args))
        if operator is aten.copy_.default and not args[0].is_meta:
            value = self._read(args[1])  # zeros are left out, to leave the pages untouched
            return args[0].copy_(value) if value.nbytes < _MAPPED_BYTES else args[0]
        if target is not None and not is_to_device:
            return self._to_host(operator, args, kwargs)
        return self._compute(operator, args, kwargs, inputs)

    def _compute(
        self, operator: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Any:
        if torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs)
        if _is_sized_by_data(operator, args, kwargs):
            result = self._size_from_values(operator, args, kwargs, inputs)
        elif operator is aten._grouped_mm.default:  # whose meta kernel takes only bfloat16
            factors = (factor.bfloat16() for factor in args[:2])
            result = operator(*factors, *args[2:], **kwargs).to(args[0].dtype)
        else:
            result = self._shapes.run(operator, args, kwargs, inputs)
        if "empty" not in _name(operator):
            self._ledger.count_operator(_name(operator))
            self._follow_values(operator, args, kwargs, inputs, tensors_in(result))
        return result

    def _follow_values(
        self,
        operator: OpOverload,
        args: Any,
        kwargs: Any,
        inputs: list[Tensor],
        outputs: list[Tensor],
    ) -> None:
        values = self._values
        if operator._schema.is_mutable:
            for tensor in outputs or tensors_in(args[0]):
                values.forget(tensor)
        elif operator is aten.topk.default:  # a router's choice of experts
            routes = (outputs[1].shape, args[0].shape[-1], self._expert_load)
            values.set(outputs[1], Call(_routes, routes))
        elif _name(operator).endswith("_like") or all(map(values.knows, inputs)):
            call = values.call(operator, args, kwargs)
            for number, tensor in enumerate(outputs):
                if all(tensor.untyped_storage() is not t.untyped_storage() for t in inputs):
                    values.set(tensor, call, number)

    def _size_from_values(
        self, operator: OpOverload, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]
    ) -> Tensor:
        self._ledger.host_reads += 1
        if not self._values.knows(inputs[-1]):  # the mask or the counts
            raise CannotRunDryError(f"the size of {_name(operator)}'s result depends on the data")
        if (call := self._values.call(operator, args, kwargs)) not in self._sized_by_data:
            self._sized_by_data[call] = Geometry.of(call.result())
        return self._sized_by_data[call].empty()

    def _to_host(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Tensor:
        if operator is not aten._to_copy.default:  # such as `new_zeros`, which reads nothing
            return self._values.call(operator, args, kwargs).result()
        return self._read(args[0], kwargs.get("dtype"))

    def _read(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The trainer's own reads, such as a gradient's norm, change no shape and get zeros."""
        self._ledger.host_reads += 1
        dtype = dtype or tensor.dtype
        is_large_result = tensor.is_floating_point() and tensor.nbytes >= _MAPPED_BYTES
        if self._values.knows(tensor) and not is_large_result:
            return self._values.read(tensor).to(dtype, copy=True)
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if (module := frame.f_globals.get("__name__", "")).startswith("transformers."):
                raise CannotRunDryError(f"{module}, line {line}, reads a computed value")
        return _untouched(tensor.shape, dtype)

    def _communicate(self, operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        """Every rank is taken to hold the same values."""
        if not _name(operator).startswith(("wait", "_wrap")):
            self._ledger.collectives[_name(operator)] += 1
        if operator.namespace != "c10d":  # the functional ones have meta kernels
            return args[0] if _name(operator) == "wait_tensor" else operator(*args, **kwargs)
        if self._is_gloo and _name(operator).lstrip("_").startswith(_COPIED_BY_GLOO):
            whole = max(sum(t.nbytes for t in tensors_in(side)) for side in args[:2])
            self._ledger.note(
                torch.empty(whole, dtype=torch.uint8, device="meta").untyped_storage()
            )
        for tensor in tensors_in(args[0]):
            self._values.forget(tensor)
        if operator is torch.ops.c10d._allgather_base_.default and self._values.knows(args[1]):
            self._values.set(args[0], self._values.call(_tiled, (args[1], args[0].shape), {}))
        work = FakeWork().boxed()
        return (args[0], work) if len(operator._schema.returns) == 2 else work


@functools.cache
def _name(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__


def _is_sized_by_data(operator: OpOverload, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.dynamic_output_shape not in operator.tags:
        return False
    if operator is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return kwargs.get("output_size") is None


def _routes(shape: Sequence[int], experts: int, load: float) -> Tensor:
    """Each token's experts, in turn from the first ones, which the first rank holds."""
    used = max(shape[-1], round(experts / load))
    return torch.arange(math.prod(shape)).view(tuple(shape)) % used


def _tiled(own: Tensor, shape: Sequence[int]) -> Tensor:
    return own.flatten().repeat(math.prod(shape) // own.numel()).view(tuple(shape))


def _untouched(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros on the host, which take no memory for as long as nothing writes to them."""
    if (size := math.prod(shape) * dtype.itemsize) < _MAPPED_BYTES:
        return torch.zeros(tuple(shape), dtype=dtype)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
    return torch.frombuffer(pages, dtype=dtype).view(tuple(shape))
