"""What the fork server imports, so that each dry run need not."""

import importlib
import warnings

from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.trainers.config import TRAINERS

with heavy_imports(), warnings.catch_warnings():
    warnings.simplefilter("ignore")  # an engine may announce each CUDA library that it lacks
    importlib.import_module("agentic_rl.trainers.dry_run.rank")
    for name in TRAINERS.built_in:
        importlib.import_module(TRAINERS[name].dry_run_module)
