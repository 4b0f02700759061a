"""The Megatron back end, and preparing a process to be one of its ranks."""

import warnings
from pathlib import Path
from typing import Any

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.megatron_patches import patch_megatron
from agentic_rl.devices.rendezvous import TIMEOUT, Rendezvous, connecting_quietly
from agentic_rl.models.config import ModelSpec
from agentic_rl.models.mcore_layout import parallel_sizes
from agentic_rl.trainers.backend import RankModel, TrainerBackend, TrainerSettings, join_ranks


class Megatron(TrainerBackend):
    used_keys = (
        *(f"trainer.{axis}_parallel" for axis in ("tensor", "context", "pipeline", "expert")),
        *("model.mcore_weights", "run.export_mcore", "trainer.lora_rank"),
    )
    distributions = ("megatron-core",)
    has_own_layers, uses_fsdp = True, False
    dry_run_module = "agentic_rl.trainers.megatron.dry_run"

    @staticmethod
    def start(settings: TrainerSettings, rank: int, rendezvous: Rendezvous) -> None:
        """Nothing may import megatron-core before this."""
        # Megatron announces each CUDA library that it lacks, and uses names that torch has renamed.
        warnings.filterwarnings("ignore", module=r"(megatron|mindspeed)\.")
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        with settings.device.adapting_megatron():
            import megatron.core.models.gpt.gpt_layer_specs
            import megatron.core.optimizer
        patch_megatron()
        join_ranks(settings, rank, rendezvous)
        _join_groups(settings.parallelism)
        # Our models draw no random numbers, so they get the tracker that tracks nothing.
        megatron.core.tensor_parallel.random.initialize_rng_tracker(inference_rng_tracker=True)

    @staticmethod
    def load(folder: Path, settings: TrainerSettings, spec: ModelSpec, policy: Any) -> RankModel:
        from agentic_rl.trainers.megatron.lora_trainer import LoraTrainer
        from agentic_rl.trainers.megatron.model import MegatronModel
        from agentic_rl.trainers.megatron.trainer import MegatronTrainer

        if settings.config.lora_rank and spec.trains:
            return LoraTrainer(folder, settings, critic=spec.is_critic)
        if settings.config.lora_rank and not spec.path:
            return policy.without_adapters()
        kind = MegatronTrainer if spec.trains else MegatronModel
        model = kind(folder, settings, critic=spec.is_critic)
        if not spec.trains:
            model.freeze()
        return model


@connecting_quietly()
def _join_groups(parallelism: Parallelism) -> None:
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel(
        **parallel_sizes(parallelism),
        distributed_timeout_minutes=int(TIMEOUT.total_seconds() // 60),
        create_gloo_process_groups=False,  # only its own checkpoints use them
    )
