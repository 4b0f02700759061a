"""The real trainer and sampler inside the test's own process."""

import torch

from agentic_rl.devices.device import Device
from agentic_rl.samplers.embedded.sampler import EmbeddedSampler
from agentic_rl.samplers.embedded.settings import EmbeddedSettings
from agentic_rl.trainers.megatron.process import start_megatron
from agentic_rl.trainers.settings import AdamSettings, ComputeSettings

CPU = Device("cpu")


def make_trainer(folder, adam=None, dtype=torch.float32, **compute):
    start_megatron(CPU)
    from agentic_rl.trainers.megatron.trainer import MegatronTrainer

    return MegatronTrainer(folder, ComputeSettings(CPU, dtype, **compute), adam or AdamSettings())


def make_frozen(folder):
    start_megatron(CPU)
    from agentic_rl.trainers.megatron.model import MegatronModel

    return MegatronModel(folder, ComputeSettings(CPU, torch.float32))


def make_sampler(folder, dtype=torch.float32, context_tokens=2048, **settings):
    settings = {"cache_tokens": 8192} | settings
    return EmbeddedSampler(folder, EmbeddedSettings(CPU, dtype, context_tokens, **settings))


def gradients(trainer):
    return dict(trainer._as_hf({n: p.main_grad for n, p in trainer._gpt.named_parameters()}))


async def as_buckets(tensors):
    for name, tensor in tensors:
        yield {name: tensor}


class Awaited:
    """Gives a local model the async methods of a remote one, and notes the calls."""

    def __init__(self, model):
        self.model = model
        self.calls = []

    def __getattr__(self, method):
        async def call(*args):
            self.calls.append((method, *args))
            return getattr(self.model, method)(*args)

        return call
