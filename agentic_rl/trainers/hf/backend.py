"""The `hf` back end: transformers' own models, split by FSDP."""

from pathlib import Path
from typing import Any

from agentic_rl.models.config import ModelSpec
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.trainers.backend import RankModel, TrainerBackend, TrainerSettings, join_ranks


class Hf(TrainerBackend):
    used_keys = ("trainer.lora_rank", "model.vision")
    has_own_layers, uses_fsdp = False, True
    dry_run_module = "agentic_rl.trainers.hf.dry_run"
    start = staticmethod(join_ranks)

    @staticmethod
    def load(folder: Path, settings: TrainerSettings, spec: ModelSpec, policy: Any) -> RankModel:
        with heavy_imports():
            from agentic_rl.trainers.hf.model import HfModel
            from agentic_rl.trainers.hf.trainer import HfTrainer

        if settings.config.lora_rank and not (spec.trains or spec.path):
            return policy.without_adapters()
        return (HfTrainer if spec.trains else HfModel)(folder, settings, critic=spec.is_critic)
