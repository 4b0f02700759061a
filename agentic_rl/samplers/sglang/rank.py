"""What runs inside each of SGLang's ranks, for `SglangSampler` to call."""

import os
import pickle
import sys
import threading
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sglang.srt.managers import io_struct
from sglang.srt.managers import scheduler as scheduling
from sglang.srt.model_executor.model_runner_components import weight_updater
from torch import Tensor

from agentic_rl.core.grammar import Grammars
from agentic_rl.devices import sglang_cpu
from agentic_rl.devices.device import Device
from agentic_rl.devices.profiling import Tracer
from agentic_rl.devices.rendezvous import lengthen_default_timeouts
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.sglang.choice import Chooser
from agentic_rl.weights.tokenizer import read_tokenizer
from agentic_rl.weights.transports import Bucket, BucketMeta, Transport

_WEIGHTS, _CACHE = "weights", "kv_cache"
# DeepSeek's loader fuses these two, and drops one that comes without the other.
_FUSED_HALVES = (".q_a_proj.", ".kv_a_proj_with_mqa.")


def run_rank(arguments: Any, *rest: Any) -> None:
    """A rank's process: SGLang's scheduler, whose calls by name now go to a `Rank`."""
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
    lengthen_default_timeouts()
    if arguments.device == "cpu":
        sglang_cpu.adapt_rank()
    rank = Rank()
    heartbeat.beat_while(rank.is_starting_up)

    def handle(scheduler: Any, request: Any) -> Any:
        return io_struct.RpcReqOutput(success=True, message=rank.answer(scheduler, request))

    scheduling.Scheduler.handle_rpc_request = handle
    # It is for a router, and would leave a file in /dev/shm after a kill.
    scheduling.create_load_snapshot_writer = lambda *_, **__: None
    scheduling.run_scheduler_process(arguments, *rest)
    os._exit(1)  # it returns only after an error, and the other ranks may never join its teardown


class Rank:
    def __init__(self) -> None:
        self._scheduler: Any = None
        self._place: object = None
        self._halves: Bucket = {}

    def is_starting_up(self) -> bool:
        """Whether its start has moved on since it was last asked, as in capturing graphs."""
        if self._scheduler:
            return False
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        before, self._place = self._place, (frame.f_code, frame.f_lasti)
        return before != self._place

    def answer(self, scheduler: Any, request: Any) -> str:
        """Returns every rank's result or failure. SGLang's own would report only the first's."""
        self._scheduler, self._runner = scheduler, scheduler.tp_worker.model_runner
        try:
            args = pickle.loads(bytes.fromhex(request.parameters["args"]))
            own: tuple[Any, str | None] = getattr(self, request.method)(*args), None
        except Exception:
            own = None, traceback.format_exc()
        answers = [None] * scheduler.tp_group.world_size
        torch.distributed.all_gather_object(answers, own, group=scheduler.tp_group.cpu_group)
        return pickle.dumps(answers).hex()

    def adapt(
        self, device: Device, folder: str, ends: frozenset[int], banned: frozenset[int]
    ) -> None:
        self._device, self._tracer = device, Tracer(device, "sampler")
        self._number = self._scheduler.tp_group.rank_in_group
        self._memory = self._scheduler.weight_updater
        if not device.is_accelerator:
            self._memory.memory_saver_adapter = sglang_cpu.MemorySaver(self._runner)
            sglang_cpu.replace_attention(self._runner)
        self._scheduler.model_config.hf_eos_token_id = set()  # only our own ids end a reply
        grammars = Grammars(partial(read_tokenizer, Path(folder)))
        chooser = Chooser(grammars, ends, banned, pins=device.is_accelerator)
        worker = self._scheduler.tp_worker
        forward = worker.forward_batch_generation

        def forward_and_choose(batch: Any, *args: Any, **kwargs: Any) -> Any:
            self._runner.sample = partial(chooser.sample, batch.reqs)
            heartbeat.beat()  # a reply reaches the sampler only when it is whole
            return forward(batch, *args, **kwargs)

        worker.forward_batch_generation = forward_and_choose

    def max_running(self) -> int:
        return self._scheduler.max_running_requests

    def is_idle(self) -> bool:
        return self._scheduler.is_fully_idle()

    def switch_trace(self, folder: Path | None) -> None:
        if not self._number:
            self._tracer.switch(folder)

    def sleep(self, keeps_weights: bool) -> None:
        """On an accelerator, SGLang was told at its start whether to keep them on the host."""
        if not self._device.is_accelerator:
            self._memory.memory_saver_adapter.keeps_weights = keeps_weights
        if tags := [tag for tag in (_CACHE, _WEIGHTS) if tag not in self._memory.offload_tags]:
            request = io_struct.ReleaseMemoryOccupationReqInput(tags=tags)
            self._memory.release_memory_occupation(request)
        self._device.release_cached_memory()

    def wake(self, wanted: tuple[str, ...] = (_WEIGHTS, _CACHE)) -> None:
        if tags := [tag for tag in wanted if tag in self._memory.offload_tags]:
            request = io_struct.ResumeMemoryOccupationReqInput(tags=tags)
            self._memory.resume_memory_occupation(request)

    def clear_cache(self) -> bool:
        """A cache that sleeps was cleared as it went, and has no memory to write to."""
        return _CACHE in self._memory.offload_tags or self._scheduler.flush_cache()

    def join_transport(self, transport: Transport, first_receiver: int) -> None:
        self._receiver = transport.open_receiver(first_receiver + self._number)

    def forget_weights(self) -> None:
        """Loaders skip names that they don't know. A NaN that is left shows what was missed."""
        if problem := weight_updater._unsupported_derived_weight_cache_error(self._runner.model):
            raise RuntimeError(problem)
        self.wake((_WEIGHTS,))
        self._runner.weight_updater.begin_weight_update()
        self._halves = {}
        for parameter in self._runner.model.parameters():
            parameter.data.fill_(torch.nan)

    def load_bucket(self, metas: list[BucketMeta]) -> None:
        tensors = self._halves | metas[self._number].receive(self._receiver)
        alone = [name for name in tensors if self._lacks_other_half(name, tensors)]
        self._halves = {name: tensors.pop(name).clone() for name in alone}
        if tensors:
            self._runner.model.load_weights(tensors.items())
        self._device.synchronize()

    def finish_loading(self) -> list[str]:
        """Returns the names of the weights that the update missed."""
        named = self._runner.model.named_parameters()
        missed = [name for name, parameter in named if parameter.sum().isnan()]
        self._runner.weight_updater.end_weight_update(run_post_load=False)
        self._device.release_cached_memory()
        return missed

    def _lacks_other_half(self, name: str, tensors: dict[str, Tensor]) -> bool:
        if not getattr(self._runner.model_config.hf_config, "q_lora_rank", None):
            return False
        pairs = (_FUSED_HALVES, _FUSED_HALVES[::-1])
        return any(own in name and name.replace(own, other) not in tensors for own, other in pairs)
