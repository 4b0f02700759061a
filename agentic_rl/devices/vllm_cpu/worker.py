"""vLLM's worker on a CPU. Its sleep frees what a device would lose, which wakes up as NaN."""

import warnings
from contextlib import nullcontext
from typing import Any

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  # replaces torch's streams and events, in this process
from torch import Tensor
from torch.utils._pytree import tree_leaves
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.attention import mla_attention
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes
from vllm.v1.worker.workspace import init_workspace_manager

from agentic_rl.devices.cpu import Cpu
from agentic_rl.devices.offload import Offload
from agentic_rl.devices.rendezvous import connecting_quietly
from agentic_rl.devices.vllm_cpu.latent_attention import NoPrefill
from agentic_rl.devices.vllm_cpu.layers import PlainExperts, cache_slots

_LEAST_CACHE_TOKENS = 16384


class PlainCpuWorker(Worker):
    @connecting_quietly()
    def init_device(self) -> None:
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated")
        init_worker_distributed_environment(
            self.vllm_config,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            backend="gloo",
        )
        CustomOp.register_oot(PlainExperts, "UnquantizedFusedMoEMethod")
        mla_attention.get_mla_prefill_backend = lambda _: NoPrefill
        if self.model_config.is_hybrid:
            from agentic_rl.devices.vllm_cpu.delta_net import use_plain_delta_nets

            use_plain_delta_nets(has_vision=self.model_config.is_multimodal_model)
        self.device = torch.device("cpu")
        Cpu().choose_kernels()
        init_workspace_manager(self.device, 1)
        self.model_runner = _Runner(self.vllm_config, self.device)
        self._memory = {"weights": Offload(), "kv_cache": Offload()}
        self._lost: set[str] = set()

    def determine_available_memory(self) -> int:
        tokens = max(2 * self.model_config.max_model_len, _LEAST_CACHE_TOKENS)
        layers = self.get_kv_cache_spec().values()
        return sum(tokens * layer.page_size_bytes // layer.block_size for layer in layers)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def sleep(self, level: int = 1) -> None:
        self._lost = {"kv_cache"} if level == 1 else set(self._memory)
        for tag, memory in self._memory.items():
            (memory.discard if tag in self._lost else memory.move_to_host)(self._tensors(tag))

    def wake_up(self, tags: list[str] | None = None) -> None:
        for tag in tags or self._memory:
            self._memory[tag].restore()
            for tensor in self._tensors(tag) if tag in self._lost else ():
                tensor.data.fill_(torch.nan)

    def _tensors(self, tag: str) -> list[Tensor]:
        runner = self.model_runner
        caches = tree_leaves(runner.kv_caches)  # a recurrent layer has two
        return list(runner.get_model().parameters() if tag == "weights" else caches)

    def _maybe_get_memory_pool_context(self, tag: str) -> nullcontext[None]:
        return nullcontext()


class _Runner(CPUModelRunner):
    def _postprocess_triton(self) -> None:
        """vLLM's own would put a compiled kernel in the Triton one's place."""
        BlockTable.compute_slot_mapping = _compute_slot_mapping


def _compute_slot_mapping(table: Any, count: int, query_starts: Tensor, positions: Tensor) -> None:
    requests = torch.repeat_interleave(query_starts[: count + 1].diff().long())
    tokens = len(requests)
    table.slot_mapping.gpu[:tokens] = cache_slots(
        table.block_table.gpu, table.block_size, requests, positions[:tokens]
    )
