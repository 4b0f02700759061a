"""Between whole Hugging Face tensors and the shards that Megatron's ranks hold."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from agentic_rl.models.mcore_layout import McoreLayout, is_expert
from agentic_rl.runtime import heartbeat
from agentic_rl.weights.transports import Bucket, Gathering, carve


class Shards:
    """Every method is collective: all ranks must call it, and run its result to the end."""

    def __init__(self, parameters: dict[str, nn.Parameter], layout: McoreLayout) -> None:
        self.parameters = parameters
        self._layout = layout
        for name, parameter in parameters.items():
            vars(parameter).update(_marks(name, layout))
        mine = {n: p.shape for n, p in parameters.items() if _is_first_copy(n, p, layout)}
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, mine)
        # For each tensor: the ranks that speak for its shards, in order, with each shard's shape.
        self._sources: dict[str, dict[int, torch.Size]] = {}
        for rank, theirs in enumerate(everyone):
            for name, shape in theirs.items():
                self._sources.setdefault(name, {})[rank] = shape

    @torch.no_grad()
    def gather(self, shard_of: Callable[[str], Tensor], dtype: torch.dtype) -> Gathering:
        """Each whole tensor in turn, on every rank, so that any of them can feed a sampler."""
        total = sum(map(self._elements, self._sources)) * dtype.itemsize
        return Gathering(partial(self._buckets, shard_of, dtype), total)

    def _buckets(
        self, shard_of: Callable[[str], Tensor], dtype: torch.dtype, bucket_bytes: int
    ) -> Iterator[Bucket]:
        for names in self._plan(bucket_bytes // dtype.itemsize):
            heartbeat.beat()
            yield self._gather_bucket(names, shard_of, dtype)

    def _plan(self, most_elements: int) -> list[list[str]]:
        """The names in each bucket. Tensors of the same ranks go together, to share broadcasts."""
        buckets: list[list[str]] = []
        room = -1
        for name in sorted(self._sources, key=lambda name: list(self._sources[name])):
            if self._elements(name) > room:
                buckets.append([])
                room = most_elements
            buckets[-1].append(name)
            room -= self._elements(name)
        # The largest goes first, so that a transport's buffer never has to grow.
        largest = max(buckets, key=lambda names: sum(map(self._elements, names)))
        return [largest, *(names for names in buckets if names is not largest)]

    def _gather_bucket(
        self, names: list[str], shard_of: Callable[[str], Tensor], dtype: torch.dtype
    ) -> Bucket:
        """Gathers a bucket, with one broadcast from each rank that speaks for any of it."""
        # Every holder asks for its shard, as `shard_of` may be collective.
        own = {name: shard_of(name).detach() for name in names if name in self.parameters}
        if wrong := [name for name, shard in own.items() if shard.dtype != dtype]:
            raise TypeError(f"{wrong[0]} is {own[wrong[0]].dtype}, but is gathered as {dtype}")
        shapes: dict[int, dict[str, torch.Size]] = {}
        for name in names:
            for source, shape in self._sources[name].items():
                shapes.setdefault(source, {})[name] = shape
        like, shards = next(iter(self.parameters.values())), {}
        for source, theirs in shapes.items():
            if source == dist.get_rank():
                flat = _end_to_end([own.pop(name) for name in theirs])
            else:
                flat = like.new_empty(sum(map(torch.Size.numel, theirs.values())), dtype=dtype)
            dist.broadcast(flat, source)
            shards[source] = carve(flat, theirs)
        own.clear()
        bucket: Bucket = {}
        for name in names:
            bucket.update(self._layout.to_hf(name, [shards[s][name] for s in self._sources[name]]))
        return bucket

    def _elements(self, name: str) -> int:
        return sum(shape.numel() for shape in self._sources[name].values())


def _end_to_end(tensors: list[Tensor]) -> Tensor:
    """A lone tensor is not copied, as it may be many times a bucket's size."""
    flat = [tensor.contiguous().view(-1) for tensor in tensors]
    return flat[0] if len(flat) == 1 else torch.cat(flat)


def replica_group(name: str) -> Any:
    """The data- and context-parallel ranks that hold the same shard of this tensor."""
    if is_expert(name):
        return parallel_state.get_expert_data_parallel_group()
    return parallel_state.get_data_parallel_group(with_context_parallel=True)


def _marks(name: str, layout: McoreLayout) -> dict[str, bool]:
    """What Megatron reads off a parameter. A move to an NPU may drop marks that were set before."""
    is_copied = _is_on_every_tensor_rank(name, layout)
    return {
        # Megatron marks split tensors only while initialising them, which we skip. Unmarked, all
        # but one rank's shard would be missing from the gradient's norm.
        "tensor_model_parallel": not is_copied,
        # Under sequence parallelism each copy sees only some tokens, so their gradients add up.
        "sequence_parallel": is_copied and name != "value_head.weight",
        # Megatron sets experts apart only under expert parallelism. Without it too, each
        # tensor-parallel rank has a copy of them that sees only some of the tokens.
        "allreduce": not is_expert(name),
    }


def _is_first_copy(name: str, parameter: nn.Parameter, layout: McoreLayout) -> bool:
    is_tied_copy = getattr(parameter, "shared", False)
    tensor_rank = parallel_state.get_tensor_model_parallel_rank()
    is_tensor_copy = tensor_rank > 0 and _is_on_every_tensor_rank(name, layout)
    return replica_group(name).rank() == 0 and not is_tied_copy and not is_tensor_copy


def _is_on_every_tensor_rank(name: str, layout: McoreLayout) -> bool:
    return layout.dimension(name) is None and not is_expert(name)
