"""What stands in for a device, its weight files and the other ranks. It patches for good."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.testing._internal.distributed.fake_pg import _create_fake_pg
from torch.utils._pytree import tree_map_only

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.device import Device
from agentic_rl.devices.megatron_patches import patch_megatron_for_cpu
from agentic_rl.models.architecture import (
    expert_count,
    reshapes_logits,
)
from agentic_rl.models.mcore_layout import McoreLayout, padded_vocabulary
from agentic_rl.trainers.dry_run.ledger import Ledger, Memory
from agentic_rl.trainers.flops import empty_model
from agentic_rl.trainers.hf.scorer import Scorer
from agentic_rl.trainers.settings import TrainerSettings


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


def install(settings: TrainerSettings, ledger: Ledger) -> None:
    register_backend()
    _count_resizes(ledger)
    _make_tensors_on_host()
    if not settings.compute.device.is_accelerator:  # attention and the head choose by this
        _replace("torch.Tensor.is_cpu", True)
    if settings.backend == "hf":
        _for_hf()
    else:
        _for_megatron(settings.compute.parallelism)


def count_written_bytes() -> list[int]:
    """From now on a weight file is left empty, and its size is appended to this list."""
    sizes: list[int] = []

    def save_file(tensors: Mapping[str, Tensor], file: Path, **_: Any) -> None:
        sizes.append(sum(tensor.nbytes for tensor in tensors.values()))
        file.touch()

    _replace("agentic_rl.weights.hf_folder.save_file", save_file)
    return sizes


def _replace(name: str, value: object) -> None:
    """It fails if there is no such name."""
    patch(name, value).start()


def _count_resizes(ledger: Ledger) -> None:
    """Offloading and FSDP resize storages, which no dispatch mode sees."""
    resize = UntypedStorage.resize_

    def counted(storage: UntypedStorage, size: int) -> None:
        resize(storage, size)
        ledger.note(storage)

    _replace("torch.UntypedStorage.resize_", counted)


def _make_tensors_on_host() -> None:
    """`torch.tensor` hides from dispatch modes what it reads, and what it puts on the device."""
    make = torch.tensor

    def tensor(data: Any, *, device: Any = None, **options: Any) -> Tensor:
        on_host = make(tree_map_only(Tensor, Tensor.tolist, data), device="cpu", **options)
        return on_host.to(device or make(()).device)

    _replace("torch.tensor", tensor)


def _for_hf() -> None:
    vars(torch)["meta"] = torch.cpu  # FSDP takes streams and events from the device's module
    fsdp = "torch.distributed.fsdp._fully_shard"
    _replace(f"{fsdp}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params", lambda _: None)
    _replace(f"{fsdp}._fsdp_init._get_device_from_mesh", lambda _: torch.device("meta"))
    _replace(f"{fsdp}._fully_shard._get_device_from_mesh", lambda _: torch.device("meta"))
    _replace("torch.nn.functional.scaled_dot_product_attention", _fused_attention)
    _replace("agentic_rl.trainers.hf.model.load_model", empty_model)
    _replace("agentic_rl.trainers.hf.model.Scorer", lambda *a, **k: Scorer(*a, **k).to("meta"))
    _replace(
        "agentic_rl.trainers.hf.model.HfModel._head_is_one_product",  # which compares values
        lambda own: not reshapes_logits(own._model.config.get_text_config()),
    )


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On the meta device torch would choose the plain formula, which keeps all the scores."""
    if (copies := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    bias = None if attn_mask is None else attn_mask.to(q.dtype).expand(*q.shape[:3], -1)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(q, k, v, bias, True, is_causal=options.get("is_causal", False))[0]


def _for_megatron(parallelism: Parallelism) -> None:
    from agentic_rl.trainers.megatron.shards import Shards

    class UnreadShards(Shards):
        def __init__(self, parameters: dict[str, torch.nn.Parameter], layout: McoreLayout) -> None:
            def gather(everyone: list[Any], own: dict[str, torch.Size]) -> None:
                everyone[:] = _every_ranks_shards(own, parameters, layout, parallelism)

            with patch.object(dist, "all_gather_object", gather):
                super().__init__(parameters, layout)

        def read(self, *_: Any, **__: Any) -> None:
            """There are no weights."""

    _replace("agentic_rl.trainers.megatron.model.Shards", UnreadShards)


def _shard_shapes(own: Mapping[str, Tensor], layout: McoreLayout) -> dict[str, torch.Size]:
    """For every tensor of the model, from this rank's: all layers are alike, and all experts."""
    config, ranks = layout.config, layout.tensor_parallel
    table = torch.Size([padded_vocabulary(config, ranks) // ranks, config.hidden_size])
    patterns = {re.sub(r"\.\d+\.", ".{}.", name): tensor.shape for name, tensor in own.items()}
    shapes = {"embedding.word_embeddings.weight": table}
    for layer in range(config.num_hidden_layers):
        for expert in range(expert_count(config) or 1):
            shapes |= {p.format(layer, expert): s for p, s in patterns.items() if "{}" in p}
    shapes["decoder.final_layernorm.weight"] = table[1:]
    return shapes if config.tie_word_embeddings else shapes | {"output_layer.weight": table}


def _every_ranks_shards(
    own: dict[str, torch.Size],
    held: Mapping[str, Tensor],
    layout: McoreLayout,
    parallelism: Parallelism,
) -> list[dict[str, torch.Size]]:
    """Which other rank sends a shard makes no difference to this one."""
    others: list[dict[str, torch.Size]] = [{} for _ in range(parallelism.ranks - 1)]
    for name, shape in _shard_shapes(held, layout).items():
        count = 1 if layout.dimension(name) is None else parallelism.tensor
        for theirs in others[: count - (name in own)]:
            theirs[name] = shape
    return [*others[: dist.get_rank()], own, *others[dist.get_rank() :]]
