"""Methods that vLLM adds to each of its workers, for `VllmSampler` to call."""

import os
import pickle
import threading
from typing import Any

import psutil
import torch

from agentic_rl.devices.vllm_patches import report_tempered_logprobs


class WorkerExtension:
    """vLLM's calls carry only plain data, so our own objects come pickled."""

    model_runner: Any
    rank: int

    def serve(self, owner_pid: int) -> None:
        report_tempered_logprobs(self.model_runner.sampler)
        threading.Thread(target=_exit_after, args=[psutil.Process(owner_pid)], daemon=True).start()

    def join_transport(self, pickled: bytes, first_receiver: int) -> None:
        transport = pickle.loads(pickled)
        self._transport_device = transport.device
        self._inlet = transport.inlet(first_receiver + self.rank)

    def forget_weights(self) -> None:
        """vLLM's loaders skip names they don't know, and count a fused tensor done at its first
        part. A NaN that is left shows any element that an update missed."""
        for parameter in self.model_runner.get_model().parameters():
            parameter.data.fill_(torch.nan)

    def load_parcel(self, pickled: bytes) -> None:
        tensors = pickle.loads(pickled)[self.rank].receive(self._inlet)
        self.model_runner.get_model().load_weights(tensors.items())
        self._transport_device.synchronize()

    def missing_weights(self) -> list[str]:
        self._transport_device.release_cached_memory()
        parameters = self.model_runner.get_model().named_parameters()
        return [name for name, parameter in parameters if parameter.max().isnan()]


def _exit_after(owner: psutil.Process) -> None:
    """An engine whose owner is killed would otherwise hold its device for ever."""
    owner.wait()
    os._exit(1)
