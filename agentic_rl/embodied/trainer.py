"""A trainer rank: the policy, its method, and their part of a checkpoint."""

import gc
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from agentic_rl.cluster.monitor import join_run
from agentic_rl.core.loop import Metrics
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import TIMEOUT, Rendezvous, connecting_quietly
from agentic_rl.embodied.config import EmbodiedConfig, PolicyConfig
from agentic_rl.embodied.controller import Controller, save_tensors
from agentic_rl.embodied.methods.base import Method
from agentic_rl.embodied.methods.cloning import clone, in_chunks
from agentic_rl.embodied.methods.policy_gradient import Grpo, Ppo
from agentic_rl.embodied.methods.replay import replay_rows
from agentic_rl.embodied.methods.sac import Sac
from agentic_rl.embodied.optimizer import Ranks
from agentic_rl.embodied.spaces import Spaces
from agentic_rl.embodied.transitions import Transitions
from agentic_rl.embodied.worker import Weights, describe
from agentic_rl.runtime.files import writing
from agentic_rl.runtime.seeds import derive_seed

_WIDE = 128  # for narrower layers, choosing a kernel for each product costs more than it saves
_METHODS: dict[str, type[Method]] = {"ppo": Ppo, "grpo": Grpo, "sac": Sac, "rlpd": Sac}


class TrainerRank:
    """Every rank has the same state, so the first alone saves it, and any number can load it."""

    def join(
        self, keys: PolicyConfig, device: Device, rank: int, count: int, rendezvous: Rendezvous
    ) -> None:
        join_run()
        gc.freeze()  # or a search of all that was imported would stall a step
        if keys.kind != "mlp" or keys.path or max(keys.hidden, default=0) >= _WIDE:
            device.choose_kernels()
        if count > 1:
            device.synchronize()  # which loads an NPU's plugin
            store, backend = rendezvous.store("trainer", count), device.collective_backend
            with connecting_quietly():
                dist.init_process_group(
                    backend, store=store, rank=rank, world_size=count, timeout=TIMEOUT
                )

    def start(self, config: EmbodiedConfig, spaces: Spaces, device: Device) -> None:
        place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if (size := config.trainer.micro_batch_size) == "auto":
            size = 16 if config.policy.kind == "vla" else 256 if spaces.images else 4096
        self._config, self._ranks = config, Ranks(*place, size)
        torch.manual_seed(derive_seed(config.run.seed, "policy"))
        self.controller = Controller(describe(config, spaces), device.torch_device)
        self.method = _METHODS[config.algorithm.name](config, self.controller, self._ranks)

    def demonstrate(self, parts: list[Transitions]) -> None:
        """Comes before any `load`, which replaces all that this does to the saved state."""
        self._demonstrations = data = Transitions.join(parts)
        self.controller.observe(data.observations)
        if isinstance(self.method, Sac) and self._config.algorithm.name == "rlpd":
            chunks = in_chunks(data, self._config.policy.chunk)
            self.method.demonstrations.add(replay_rows(chunks, self._config.algorithm))

    def learn(self, step: int, parts: list[Transitions]) -> Metrics:
        seed, cloning_steps = self._config.run.seed, self._config.demonstrations.cloning_steps
        torch.manual_seed(derive_seed(seed, "noise", step, self._ranks.rank))
        generator = torch.Generator().manual_seed(derive_seed(seed, "order", step))
        if step <= cloning_steps:
            metrics = clone(self.method, self._demonstrations, generator)
            if step == cloning_steps:
                self.method.adam.reset()  # its moments are those of another loss
            return metrics
        data = Transitions.join(parts) if parts else None
        metrics = self.method.learn(step, data, generator)
        # Only now, as the samples were drawn under the old statistics. A clone keeps those of its
        # demonstrations, since other ones would undo what it has learned.
        if data and not cloning_steps:
            self.controller.observe(data.observations)
        return metrics

    def weights(self, version: int) -> Weights:
        """NumPy has no bfloat16, and float32 holds it exactly."""
        arrays = {
            name: (own.float() if own.is_floating_point() else own).cpu().numpy().copy()
            for name, own in self.controller.weights().items()
        }
        return Weights(version, arrays)

    def export(self, folder: Path) -> None:
        with writing(folder):
            self.controller.save(folder)

    def save(self, folder: Path) -> None:
        self.export(folder)
        for name, part in self.method.stored.items():
            save_tensors(part.state(), folder / f"{name}.safetensors")

    def load(self, folder: Path) -> None:
        self.controller.load(folder)
        for name, part in self.method.stored.items():
            part.load(load_file(folder / f"{name}.safetensors"))
