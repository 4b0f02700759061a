"""Asking a run's processes what they hold on their devices."""

import gc
import threading

import torch

from agentic_rl.cluster.sampler import SamplerActor


def tensor_bytes(_):
    """Of every live tensor in this process. Host copies are bare storages, so they don't count."""
    for thread in threading.enumerate():
        if thread.name == "checkpoint writer":  # whose copy is on the host too
            thread.join()
    storages = {t.untyped_storage() for t in gc.get_objects() if type(t) in _TENSOR_TYPES}
    return sum(storage.nbytes() for storage in storages)


def cache_bytes(vllm_worker):
    return sum(cache.untyped_storage().nbytes() for cache in vllm_worker.model_runner.kv_caches)


_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


class LookingSampler(SamplerActor):
    async def cache_bytes(self):
        return await self._sampler._on_workers(cache_bytes)
