"""MindSpeed core_r0.16.0, which makes megatron-core's CUDA calls run on an NPU.

From its import on, a process cannot compile, an all-reduce of float64 silently does nothing, and
`view` silently copies a tensor that is not contiguous. So only a trainer's process loads it.
"""

import re
import sys
import warnings
from importlib import import_module

# Its other levels swap Megatron's modules, and our layers bring their own fused operators.
_ARGUMENTS = ["--optimization-level", "0"]
_ALIAS = re.compile(r"transformers\.models\.\w+\.image_processing_\w+_fast")


def load_mindspeed() -> None:
    """It reads the command line as it is imported, and would put Ray's flags into our config."""
    if "megatron.core" in sys.modules:
        raise RuntimeError("Megatron was imported before MindSpeed, which can no longer adapt it")
    # It looks each of its patches up in every loaded module. transformers 5.5's aliases would
    # answer with 14,000 warnings a rank, and load every model's image processor.
    import_module("transformers.processing_utils")  # whose first import makes them all anew
    aliases = {name: sys.modules.pop(name) for name in list(sys.modules) if _ALIAS.fullmatch(name)}
    command_line, sys.argv = sys.argv, [sys.argv[0], *_ARGUMENTS]
    try:
        # It turns every kind of warning on, and then announces each of its patches with one.
        with warnings.catch_warnings(record=True):
            import mindspeed.megatron_adaptor  # noqa: F401
    finally:
        sys.argv = command_line
        sys.modules.update(aliases)
    # transformers 5.5 takes its empty stand-in for the real thing, and fails on import.
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]
