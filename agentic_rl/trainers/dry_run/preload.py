"""What the fork server imports, so that each dry run need not."""

import importlib
import warnings

from agentic_rl.runtime.gc_freeze import heavy_imports

with heavy_imports(), warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Megatron announces each CUDA library that it lacks
    for name in ("dry_run.rank", "megatron.trainer", "hf.trainer"):
        importlib.import_module(f"agentic_rl.trainers.{name}")
