"""Ascend NPUs, through torch_npu 2.10."""

import functools
import importlib.util
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from torch.distributed import Store

from agentic_rl.devices.accelerator import FIXED_SEGMENTS, Accelerator
from agentic_rl.devices.device import Environment, Variables
from agentic_rl.devices.npu.mindspeed import load_mindspeed
from agentic_rl.devices.npu.vllm_ascend import keep_experts_in_place
from agentic_rl.devices.packages import Package, vllm_package
from agentic_rl.devices.shared_buffer import DeviceBuffer, HostBuffer, SharedBuffer

_IMAGE = "vllm-ascend 0.23.0's container image has it"
_MINDSPEED = (
    "PyPI has only a placeholder, so install branch core_r0.16.0 of github.com/Ascend/MindSpeed"
)
_ALLOCATOR = "PYTORCH_NPU_ALLOC_CONF"
_USUAL_BUFFER_MIB = 200
_EXPERT_BUFFER_MIB = 1024

_HCCL = Environment(
    # Either would derive our groups from one of the whole job, which they are not part of.
    required={"RANK_TABLE_FILE": "", "ROOTINFO_SUBCOMM_ENABLE": "0"},
    defaults={
        # A trainer and a sampler share a chip, so their default ports would collide.
        "HCCL_HOST_SOCKET_PORT_RANGE": "auto",
        "HCCL_NPU_SOCKET_PORT_RANGE": "auto",
        # In seconds. The most that every chip takes, as a hang is left to the watchdog.
        "HCCL_CONNECT_TIMEOUT": "7200",
        "HCCL_EXEC_TIMEOUT": "17340",
    },
)
_TRAINER = Environment(
    required={},
    defaults={
        "TASK_QUEUE_ENABLE": "2",
        "MIND_SPEED_LOG_LEVEL": "ERROR",  # it sets the level of every library's log
    },
)
_SAMPLER = Environment(
    required={
        _ALLOCATOR: FIXED_SEGMENTS,  # the pool that sleeps refuses the other kind
        "TASK_QUEUE_ENABLE": "1",  # graph capture refuses 2
        # Either would store weights in the NZ format, which can be neither woken nor replaced.
        "VLLM_ASCEND_ENABLE_NZ": "0",
        "VLLM_ASCEND_ENABLE_FUSED_MC2": "0",
    },
    defaults={},
)


class Npu(Accelerator):
    kind = "npu"
    ray_resource = "NPU"
    collective_backend = "hccl"
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    allocator_variable = _ALLOCATOR
    trusted_sleep_level = 1  # users of vllm-ascend report fluent but wrong text after level 2
    has_grouped_matmul = False  # under torch's name for it
    # The kernels that send tokens to experts need more than HCCL's 200 MiB. It keeps two buffers.
    expert_parallel_defaults: ClassVar[Variables] = {"HCCL_BUFFSIZE": str(_EXPERT_BUFFER_MIB)}
    expert_parallel_bytes = 2 * _EXPERT_BUFFER_MIB * 2**20
    packages = (
        Package("torch", "2.10.0", ">=2.10", _IMAGE),
        Package("torch_npu", "2.10.0.post4", ">=2.10", _IMAGE),
        Package("mindspeed", "0.16.0", "==0.16.*", _MINDSPEED),
        Package(
            "transformers", "5.5.4", ">=5.5,<6", "`pip install transformers==5.5.4` installs it"
        ),
        Package("numpy", "1.26.0", ">=1.26", "`pip install 'numpy>=1.26,<2'` installs it"),
    )
    vllm_packages = (vllm_package(_IMAGE), Package("vllm-ascend", "0.23.0", "==0.23.*", _IMAGE))

    @property
    def api(self) -> ModuleType:
        import torch_npu

        return torch_npu.npu

    def count(self) -> int:
        return super().count() if importlib.util.find_spec("torch_npu") else 0

    def describe(self) -> str:
        import torch_npu

        cann, driver = (torch_npu.npu.utils.get_cann_version(part) for part in ("CANN", "DRIVER"))
        return f"{super().describe()}, CANN {cann or '?'} (expected 9.1.0), driver {driver or '?'}"

    def separate_group(self, name: str, store: Store, rank: int, size: int) -> Any:
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        options = ProcessGroupHCCL.Options()
        options.group_id = name  # HCCL tells a process's communicators apart by name
        # Its ranks must agree on this, and expert-parallel samplers have a larger default.
        options.hccl_config = {"hccl_buffer_size": _USUAL_BUFFER_MIB}
        return ProcessGroupHCCL(store, rank, size, options)

    def environment(self, ids: list[str], *, trains: bool, fsdp: bool = False) -> Environment:
        usual = super().environment(ids, trains=trains, fsdp=fsdp)
        return usual | _HCCL | (_TRAINER if trains else _SAMPLER)

    def configure_allocator(self, settings: str) -> None:
        import torch_npu

        torch_npu.npu.memory._set_allocator_settings(settings)

    def vllm_arguments(self, memory_fraction: float) -> dict[str, Any]:
        return {
            "gpu_memory_utilization": memory_fraction,
            # Capturing every layer by itself can use up the chip's streams.
            "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"},
            # Otherwise it stops the host's irqbalance service, and moves its interrupts.
            "additional_config": {"enable_cpu_binding": False},
        }

    def shared_buffer(self, size: int) -> SharedBuffer:
        return super().shared_buffer(size) if _can_share_memory() else HostBuffer(size)

    def profile(self, folder: Path, name: str) -> Any:
        import torch_npu.profiler

        write = torch_npu.profiler.tensorboard_trace_handler(str(folder), name)
        return torch_npu.profiler.profile(on_trace_ready=write)

    @contextmanager
    def adapting_megatron(self) -> Iterator[None]:
        load_mindspeed()
        yield

    def adapt_vllm_worker(self, worker: Any) -> None:
        keep_experts_in_place(worker)


@functools.cache
def _can_share_memory() -> bool:
    """Tries it once, with one byte, as memory whose handle nobody opens is never freed."""
    with Npu().fixed_segments():
        trial = DeviceBuffer(1, Npu.kind)
    try:
        trial.handle()
    except RuntimeError as error:
        warnings.warn(
            "weights go through the host's memory, as the NPU's cannot be shared (that needs "
            f"driver 25.3.rc1 or newer): {str(error).splitlines()[0]}",
            stacklevel=1,
        )
        return False
    return True
