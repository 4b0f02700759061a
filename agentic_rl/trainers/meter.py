"""How long a trainer rank computes, and what share of the devices' rate its models get."""

from pathlib import Path

from agentic_rl.batching.sorted_rows import Work
from agentic_rl.core.loop import Metrics
from agentic_rl.devices.profiling import Tracer, measure_peak_flops
from agentic_rl.runtime.stopwatch import Stopwatch
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.flops import flops_of_pass, read_cost


class TrainerMeter:
    def __init__(self, folder: Path, settings: TrainerSettings) -> None:
        self._settings, self._peak = settings, settings.peak_flops
        self._costs = {
            role: read_cost(Path(spec.path or folder), critic=spec.is_critic)
            for role, spec in settings.models.items()
        }
        self._tracer = Tracer(self._settings.device, "trainer")
        self.start(None)

    def start(self, traces: Path | None) -> None:
        self.busy, self._flops = Stopwatch(), 0.0
        self._tracer.switch(traces)

    def count(self, role: str, work: Work, *, trains: bool) -> None:
        cost, has_adapters = self._costs[role], bool(self._settings.config.lora_rank)
        self._flops += flops_of_pass(cost, work, trains=trains, has_frozen_weights=has_adapters)

    def stop(self) -> Metrics:
        self._tracer.switch(None)
        settings, seconds = self._settings, self.busy.seconds
        self._peak = self._peak or measure_peak_flops(settings.device, settings.dtype)
        possible = self._peak * settings.parallelism.ranks * seconds
        return {
            "time/trainer_busy": seconds,
            "speed/mfu": self._flops / possible if possible else 0.0,
            "speed/peak_tflops": self._peak / 1e12,
        }
