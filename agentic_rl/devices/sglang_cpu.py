"""What SGLang 0.5.23 lacks on a CPU, where its kernel library is not installed.

Its scheduler, prefix cache, models and loaders run as they are, on its own plain PyTorch paths.
"""

import sys
import warnings
from importlib import import_module
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention
from agentic_rl.devices.cpu import Cpu
from agentic_rl.devices.offload import Offload


class _AbsentKernels(ModuleType):
    """SGLang imports names from it on paths that a CPU never takes."""

    __path__: list[str] = []

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def absent(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"SGLang's kernel {name} does not exist on a CPU")

        return absent


def allow_imports() -> None:
    """Call it before importing SGLang, or any of transformers' models."""
    warnings.filterwarnings("ignore", "Only CUDA, .* support|Triton is not supported")
    for name in ("sgl_kernel", "sgl_kernel.kvcacheio"):
        sys.modules[name] = _AbsentKernels(name)
    try:
        import_module("torchvision")
    except RuntimeError:
        # PyPI's is built for CUDA. Beside a CPU's torch, it describes operators that never loaded.
        for name in ("nms", "qnms"):
            torch.library.define(
                f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor"
            )
        for name in [name for name in sys.modules if name.startswith("torchvision.")]:
            del sys.modules[name]
        import_module("torchvision")


def adapt_rank() -> None:
    # It allows one rank for each NUMA node, to bind threads with a kernel that is absent.
    bootstrap: Any = import_module("sglang.srt.distributed.bootstrap")
    bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = lambda **_: None
    Cpu().choose_kernels()


def replace_attention(runner: Any) -> None:
    """SGLang's plain attention takes one request at a time, and computes its prefix again."""
    if runner.use_mla_backend:  # a first pass would expand the keys, which the cache does not hold
        latent = import_module("sglang.srt.models.deepseek_common.attention_backend_handler")
        latent.AttentionBackendRegistry.register(
            "torch_native", lambda *_: latent.AttnForwardMethod.MLA
        )
    backend = runner.attn_backend

    def plan(batch: Any) -> None:
        table = backend.req_to_token_pool.req_to_token
        rows = zip(batch.req_pool_indices.tolist(), batch.seq_lens.tolist(), strict=True)
        paths = [table[row, :length].long().numpy() for row, length in rows]
        new = [1] * len(paths) if batch.forward_mode.is_decode() else batch.extend_seq_lens.tolist()
        backend.forward_metadata = Segments.of_cache(new, paths)

    def attend(
        q: Tensor, output: Tensor, k: Tensor, v: Tensor, *_: object, scaling: float, **__: object
    ) -> None:
        output.copy_(forest_attention(q, k, v, backend.forward_metadata, scaling))

    backend.init_forward_metadata = plan
    backend._run_sdpa_forward_extend = backend._run_sdpa_forward_decode = attend


class MemorySaver:
    """Stands in for torch_memory_saver. It frees what a device would lose, which wakes as NaN."""

    def __init__(self, runner: Any) -> None:
        self.keeps_weights = False
        self._runner = runner
        self._memory = {"weights": Offload(), "kv_cache": Offload()}

    def pause(self, tag: str) -> None:
        memory = self._memory[tag]
        (memory.discard if self._is_lost(tag) else memory.move_to_host)(self._tensors(tag))

    def resume(self, tag: str) -> None:
        self._memory[tag].restore()
        for tensor in self._tensors(tag) if self._is_lost(tag) else ():
            tensor.data.fill_(torch.nan)

    def _is_lost(self, tag: str) -> bool:
        return tag != "weights" or not self.keeps_weights

    def _tensors(self, tag: str) -> list[Tensor]:
        if tag == "weights":
            return list(self._runner.model.parameters())
        pool = self._runner.token_to_kv_pool
        return pool.kv_buffer if hasattr(pool, "kv_buffer") else [*pool.k_buffer, *pool.v_buffer]
