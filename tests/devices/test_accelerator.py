import os
from unittest import mock

import pytest

from agentic_rl.devices.selection import DEVICES

QUEUES, CACHE = "CUDA_DEVICE_MAX_CONNECTIONS", "VLLM_DISABLE_COMPILE_CACHE"
EXPANDABLE, FIXED = "expandable_segments:True", "expandable_segments:False"


@pytest.mark.parametrize(
    ("kind", "process", "expected"),
    [
        ("cuda", "megatron", ("1", EXPANDABLE, None)),
        ("cuda", "fsdp", (None, EXPANDABLE, None)),
        ("cuda", "sampler", (None, None, "1")),
        ("npu", "megatron", ("1", EXPANDABLE, None)),
        ("npu", "fsdp", (None, EXPANDABLE, None)),
        ("npu", "sampler", (None, FIXED, "1")),
        *(("cpu", process, (None, None, None)) for process in ("megatron", "fsdp", "sampler")),
    ],
)
def test_the_variables_of_each_process(kind, process, expected):
    own = DEVICES[kind].environment(["0"], trains=process != "sampler", fsdp=process == "fsdp")
    names = (QUEUES, f"PYTORCH_{kind.upper()}_ALLOC_CONF", CACHE)
    assert tuple(map((own.defaults | own.required).get, names)) == expected


@pytest.mark.parametrize("usual", [EXPANDABLE, FIXED])
def test_a_gpus_shared_buffer_has_a_fixed_segment(usual):
    events = []
    with (
        mock.patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=usual),
        mock.patch("torch._C._accelerator_setAllocatorSettings", events.append),
        mock.patch("agentic_rl.devices.accelerator.DeviceBuffer", lambda n, _: events.append(n)),
    ):
        DEVICES["cuda"].shared_buffer(8)
    assert events == [FIXED, 8, usual]
