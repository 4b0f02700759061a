"""Finding the Python that has SGLang, whose requirements conflict with vLLM's and Megatron's."""

import json
import os
import subprocess
import sys
from pathlib import Path

from packaging.specifiers import SpecifierSet

from agentic_rl.devices.packages import installed_version

VERSION = "0.5.23"  # exactly this one, as its ranks are adapted through its internals
_REMEDY = f"set rollout.python to an interpreter that has sglang=={VERSION}"
_PROBE = """
import importlib.metadata, json
print(json.dumps({d.name: d.version for d in reversed(list(importlib.metadata.distributions()))}))
"""


def find_python(named: Path | None) -> Path:
    """Links are not followed, as a virtual environment's interpreter is a link out of it."""
    if named:
        return named
    beside = Path(sys.prefix).parent / ".venv-sglang/bin/python"
    return Path(sys.executable) if not beside.exists() and installed_version("sglang") else beside


def python_problem(python: Path) -> str | None:
    if not (python.is_file() and os.access(python, os.X_OK)):
        return f"SGLang {VERSION} is needed, and there is no interpreter at {python}; {_REMEDY}"
    try:
        probe = subprocess.run([python, "-c", _PROBE], capture_output=True, text=True, check=True)
        versions = json.loads(probe.stdout.strip().rpartition("\n")[2])
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", "") or str(error)).strip().rpartition("\n")[2]
        return f"{python} does not run as Python ({cause}); {_REMEDY}"
    # The trainer makes a reply's masks again, so both sides need one release of their library.
    release = (installed_version("llguidance") or "").rpartition(".")[0]
    for name, wanted in {"sglang": f"=={VERSION}", "llguidance": f"=={release}.*"}.items():
        found = versions.get(name)
        if not (found and SpecifierSet(wanted).contains(found, prereleases=True)):
            return f"{name}{wanted} is needed, and {python} has {found or 'none'}; {_REMEDY}"
    return None
