"""Methods that vLLM adds to each of its workers, for `VllmSampler` to call."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p

from agentic_rl.core.grammar import Grammars
from agentic_rl.devices.profiling import Tracer
from agentic_rl.devices.vllm_patches import report_tempered_logprobs
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.vllm.constraints import MaskLogits
from agentic_rl.samplers.vllm.drawing import SeededDraw
from agentic_rl.weights.tokenizer import read_tokenizer

_AFTER_LOADING = "process_weights_after_loading"


class WorkerExtension:
    """vLLM's calls carry only plain data, so our own objects come pickled."""

    model_runner: Any
    parallel_config: Any
    rank: int

    def adapt(self, pickled_device: bytes, folder: str) -> None:
        self._own_device = pickle.loads(pickled_device)
        self._own_device.adapt_vllm_worker(self)
        report_tempered_logprobs(self.model_runner.sampler)
        drawer = self.model_runner.sampler.topk_topp_sampler
        filters = getattr(drawer, "apply_top_k_top_p", apply_top_k_top_p)  # vllm-ascend's, if any
        drawer.forward = SeededDraw(self.model_runner, filters, pins=self.model_runner.pin_memory)
        masking = MaskLogits(self.model_runner, Grammars(partial(read_tokenizer, Path(folder))))
        self.model_runner.sampler.register_forward_pre_hook(masking, with_kwargs=True)
        # At each of the engine's steps, as a reply reaches us only when it is whole.
        self.model_runner.sampler.register_forward_hook(lambda *_: heartbeat.beat())
        self._own_tracer = Tracer(self._own_device, "sampler")
        # Among the devices of one `VllmSampler`. vLLM's rank counts within an engine.
        engine = self.parallel_config.data_parallel_rank_local or 0
        self._own_number = engine * self.parallel_config.tensor_parallel_size + self.rank

    def switch_trace(self, pickled_folder: bytes) -> None:
        if not self._own_number:
            self._own_tracer.switch(pickle.loads(pickled_folder))

    def join_transport(self, pickled: bytes, first_receiver: int) -> None:
        self._receiver = pickle.loads(pickled).open_receiver(first_receiver + self._own_number)

    def forget_weights(self) -> None:
        """vLLM's loaders count a fused tensor as done at its first part, and some skip names they
        don't know. A NaN that is left shows any element that an update missed."""
        for parameter in self.model_runner.get_model().parameters():
            parameter.data.fill_(torch.nan)

    def load_bucket(self, pickled: bytes) -> None:
        tensors = pickle.loads(pickled)[self._own_number].receive(self._receiver)
        self.model_runner.get_model().load_weights(tensors.items())
        self._own_device.synchronize()

    def finish_loading(self) -> list[str]:
        """Returns the names of the weights that the update missed."""
        model = self.model_runner.get_model()
        _refresh_derived_weights(model, self.model_runner.dtype)
        self._own_device.release_cached_memory()
        return [name for name, parameter in model.named_parameters() if parameter.sum().isnan()]


@torch.no_grad()
def _refresh_derived_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Repeats the attention layers' step after loading, in which vllm-ascend copies MLA's weights.

    The copies are no parameters, so a sync would leave them stale unseen. This step overwrites
    them in place. The experts' step cannot be repeated, and keeps no copy.
    """
    for layer in model.modules():
        if isinstance(layer, AttentionLayerBase) and hasattr(layer, _AFTER_LOADING):
            getattr(layer, _AFTER_LOADING)(dtype)
