"""The main module of the engine's process. Each rank imports it too, before it imports SGLang."""

import os
import sys

from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.gc_freeze import heavy_imports

if __name__ in ("__main__", "__mp_main__"):
    heartbeat.attach()
    with heavy_imports():
        if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
            from agentic_rl.devices.sglang_cpu import allow_imports

            allow_imports()
        from agentic_rl.samplers.sglang.server import serve

    if __name__ == "__main__":
        serve(int(sys.argv[1]))
