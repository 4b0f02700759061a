"""The real trainer and sampler inside the test's own process."""

import tempfile
from pathlib import Path
from unittest import mock

import torch

from agentic_rl.batching.shares import assemble, split_for_dp
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.devices.selection import DEVICES
from agentic_rl.models.architecture import read_config
from agentic_rl.models.config import ModelConfig, ModelSpec
from agentic_rl.models.registry import can_branch
from agentic_rl.runtime.files import writing
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.config import RolloutConfig
from agentic_rl.samplers.embedded.sampler import EmbeddedSampler
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.config import TrainerConfig
from agentic_rl.trainers.megatron.backend import Megatron
from agentic_rl.trainers.saving import finish_save
from agentic_rl.weights.transports import BucketMeta, SharedMemory, in_buckets
from tests.support.reference import as_stored

CPU = DEVICES["cpu"]


def trainer_settings(
    device=CPU, dtype=None, parallelism=None, models=None, min_shared_tokens=16, **options
):
    """`options` are keys of the `trainer` section, or fields of the settings."""
    keys = {key: options.pop(key) for key in options.keys() & TrainerConfig.model_fields}
    return TrainerSettings(
        TrainerConfig(share_prefixes=bool(min_shared_tokens), **keys),
        ModelConfig(path="base"),
        device,
        dtype or device.default_dtype,
        parallelism or Parallelism(),
        {"policy": ModelSpec(trains=True), **(models or {})},
        shortest_shared=min_shared_tokens,
        **options,
    )


def start_alone():
    if not torch.distributed.is_initialized():
        Megatron.start(trainer_settings(), 0, FileRendezvous(Path(tempfile.mkdtemp())))


def make_trainer(folder, adam=None, dtype=torch.float32, critic=False, **options):
    start_alone()
    in_memory = not can_branch(read_config(folder))
    settings = trainer_settings(CPU, dtype, names_as_in_memory=in_memory, **options | (adam or {}))
    spec = ModelSpec(trains=True, is_critic=critic)
    return Dealing(settings.backend.load(folder, settings, spec, None))


def make_frozen(folder):
    start_alone()
    return Dealing(Megatron.load(folder, trainer_settings(), ModelSpec(), None))


class Dealing:
    """Gives a rank's model whole batches, by doing the driver's part on every rank."""

    def __init__(self, model):
        self.model = model

    def __getattr__(self, name):
        return getattr(self.model, name)

    def score(self, batch):
        return self._run(batch, self.model.score, trains=False)

    def forward_backward(self, batch, loss, teacher=None):
        def run(share):
            return self.model.forward_backward(share, loss, teacher and teacher.model)

        return self._run(batch, run, trains=True)

    def save(self, folder):
        with writing(folder):
            parts = _from_every_rank(self.model.begin_save(folder).result())
            if torch.distributed.get_rank() == 0:
                finish_save(folder, parts)
        torch.distributed.barrier()

    def without_adapters(self):
        return Dealing(self.model.without_adapters())

    def _run(self, batch, run, trains):
        sizing = _from_every_rank(self.model.sizing())[0]
        own = sizing.parallelism.data_rank(torch.distributed.get_rank())
        self.share = split_for_dp(batch, sizing, trains=trains, replays=True)[own]
        return assemble(_from_every_rank(run(self.share)))


def _from_every_rank(value):
    values = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(values, value)
    return values


def sampler_settings(context_tokens, dtype=torch.float32, **keys):
    return SamplerSettings(RolloutConfig(**keys), CPU, dtype, context_tokens)


def make_sampler(folder, dtype=torch.float32, context_tokens=2048, share_prefixes=True, **capacity):
    settings = sampler_settings(context_tokens, dtype, share_prefixes=share_prefixes)
    return EmbeddedSampler(folder, settings, **{"cache_tokens": 8192} | capacity)


def gradients(trainer):
    """Each data-parallel rank holds the sum for only its own stretch."""
    from agentic_rl.trainers.megatron.shards import replica_group

    if hasattr(trainer, "_scorer"):
        learning = ((name, p) for name, p in trainer._named.items() if p.requires_grad)
        return as_stored({name: parameter.grad.full_tensor() for name, parameter in learning})

    if (model := trainer.model)._is_accumulating:  # sum it over the ranks now, and not in `step`
        model._finish_gradient()
        model.step = mock.patch.object(model, "_begin_gradient", mock.Mock())(model.step)

    def shard_of(name):
        parameter = trainer._learning.parameters[name]
        span, _ = trainer._state._owned.get(parameter, (slice(0), None))
        shard = torch.zeros_like(parameter.main_grad)
        shard.view(-1)[span] = parameter.main_grad.view(-1)[span]
        torch.distributed.all_reduce(shard, group=replica_group(name))
        return shard

    return dict(trainer._learning.gather(shard_of, torch.float32))


async def load_weights(sampler, tensors, version):
    """Into a sampler on one device, which is paused or asleep."""
    transport = SharedMemory(CPU, receivers=1)
    sender = transport.open_sender(0)
    await sampler.connect(transport, 0)
    await sampler.begin_update()
    for bucket in in_buckets(((name, tensor.detach()) for name, tensor in tensors), 2**14):
        await sampler.load([BucketMeta.send(bucket, sender)])
    await sampler.finish_update(version)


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
