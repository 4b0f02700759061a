"""The embedded back end, which runs transformers' own models and needs nothing installed."""

from pathlib import Path

from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.samplers.backend import HostedSampler, SamplerBackend


class Embedded(SamplerBackend):
    used_keys = ("model.vision",)
    has_names_as_in_memory = True

    async def open(self, folder: Path) -> HostedSampler:
        with heavy_imports():
            from agentic_rl.samplers.embedded.sampler import EmbeddedSampler

        return EmbeddedSampler(folder, self.settings)
