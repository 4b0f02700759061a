"""One rank's part of a model for each role."""

from pathlib import Path
from typing import Any

import torch.distributed as dist

from agentic_rl.devices.rendezvous import TIMEOUT, Rendezvous, connecting_quietly
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.trainers.megatron.process import start_megatron
from agentic_rl.trainers.settings import ComputeSettings, TrainerSettings


def teacher_role(name: str) -> str:
    return f"teacher {name}"


def load_roles(
    folder: Path, settings: TrainerSettings, rank: int, rendezvous: Rendezvous
) -> dict[str, Any]:
    compute, adam = settings.compute, settings.adam
    start = _start_hf if settings.backend == "hf" else _start_megatron
    with heavy_imports():
        frozen, trainer = start(compute, rank, rendezvous)
    compute.device.choose_kernels()
    models = {"policy": (policy := trainer(folder, compute, adam))}
    if settings.with_reference:
        models["reference"] = policy.without_adapters() if compute.lora else frozen(folder, compute)
    if settings.with_critic:
        models["critic"] = trainer(folder, compute, adam, critic=True)
    return models | {
        teacher_role(n): frozen(path, compute) for n, path in settings.teachers.items()
    }


def _start_megatron(compute: ComputeSettings, rank: int, rendezvous: Rendezvous) -> tuple[Any, Any]:
    start_megatron(compute.device, compute.parallelism, rank, rendezvous)
    from agentic_rl.trainers.megatron.model import MegatronModel
    from agentic_rl.trainers.megatron.trainer import MegatronTrainer

    return MegatronModel, MegatronTrainer


def _start_hf(compute: ComputeSettings, rank: int, rendezvous: Rendezvous) -> tuple[Any, Any]:
    _join_ranks(compute, rank, rendezvous)
    from agentic_rl.trainers.hf.model import HfModel
    from agentic_rl.trainers.hf.trainer import HfTrainer

    return HfModel, HfTrainer


@connecting_quietly()
def _join_ranks(compute: ComputeSettings, rank: int, rendezvous: Rendezvous) -> None:
    ranks, backend = compute.parallelism.ranks, compute.device.collective_backend
    compute.device.synchronize()  # which loads an NPU's plugin
    store = rendezvous.store("trainer", ranks)
    dist.init_process_group(backend, store=store, rank=rank, world_size=ranks, timeout=TIMEOUT)
