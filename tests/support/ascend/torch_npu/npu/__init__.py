"""`torch.npu`. Every process computes on the first chip that it sees."""

import contextlib
import os
from types import SimpleNamespace

import torch

from torch_npu.npu import memory, utils  # noqa: F401

_CHIPS = "0,1,2,3,4,5,6,7"


def visible_chips():
    chips = list(filter(None, os.environ.get("ASCEND_RT_VISIBLE_DEVICES", _CHIPS).split(",")))
    assert chips == sorted(chips), "CANN needs the chips in ascending order"
    return chips


def device_count():
    return len(visible_chips())


def is_available():
    return device_count() > 0


def current_device():
    return 0


def get_device_name(device=None):
    return "Ascend double"


def get_device_properties(device=None):
    return SimpleNamespace(total_memory=2**28)


def mem_get_info(device=None):
    return 2**35, 2**36


def get_rng_state(device=None):
    return torch.zeros(16, dtype=torch.uint8)


def _nothing(*_, **__):
    return None


class Stream:
    wait_stream = wait_event = synchronize = _nothing

    def record_event(self):
        return self


synchronize = empty_cache = ipc_collect = manual_seed_all = set_rng_state = _nothing
_is_in_bad_fork = is_current_stream_capturing = _nothing
current_stream = Stream
stream = device = contextlib.nullcontext
is_initialized = is_available
# Only the real MindSpeed needs these.
_lazy_call = _nothing
mstx = SimpleNamespace(range_start=_nothing, range_end=_nothing)
