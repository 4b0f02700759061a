"""The embedded back end, which runs transformers' own models and needs nothing installed."""

from dataclasses import replace
from pathlib import Path

from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.backend import HostedSampler, SamplerBackend, SamplerMemory


class Embedded(SamplerBackend):
    used_keys = ("model.vision", "rollout.sleep_level")
    has_names_as_in_memory = True

    async def open(self, folder: Path) -> HostedSampler:
        with heavy_imports():
            from agentic_rl.samplers.embedded.sampler import EmbeddedSampler

        return EmbeddedSampler(folder, self.settings, discards_weights=self.sleep_level == 2)

    def memory(self, weights: float, token: int, device_bytes: int, most: float) -> SamplerMemory:
        memory = super().memory(weights, token, device_bytes, most)
        return replace(memory, asleep=0) if self.sleep_level == 2 else memory
