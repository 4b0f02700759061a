"""Installing the doubles in ascend/ for other processes. None may enter the tests' own."""

import os
import subprocess
from pathlib import Path

import torch

from tests.support.jobs import REPOSITORY

_SOURCES = Path(__file__).with_name("ascend")
_PACKAGES = {
    "torch_npu-2.10.0.post4": "[torch.backends]\ntorch_npu = torch_npu:_autoload\n",
    "vllm_ascend-0.23.0": "[vllm.platform_plugins]\nascend = vllm_ascend:register\n",
    "mindspeed-0.16.0": "",
}


def install_ascend(folder):
    """The variables under which Python sees NPUs. MINDSPEED_DIR may name a real checkout."""
    for package, entry_points in _PACKAGES.items():
        (info := folder / f"{package}.dist-info").mkdir()
        name, version = package.split("-")
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(entry_points)
    paths = [os.environ.get("MINDSPEED_DIR"), folder, _SOURCES, REPOSITORY]
    paths.append(os.environ.get("PYTHONPATH"))
    return {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "NPU_DOUBLE_LIBRARY": str(_compile(folder / "device.so")),
        # Not from 0, so that a chip's number is not its index.
        "ASCEND_RT_VISIBLE_DEVICES": "4,6",
    }


def _compile(library):
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
    source = _SOURCES / "device.cpp"
    subprocess.run(["c++", *flags, source, "-lc10", "-ltorch_cpu", "-o", library], check=True)
    return library
