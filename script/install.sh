#!/usr/bin/env bash
# Makes .venv and installs the project into it, unless that is already done.
# Usage: script/install.sh [EXTRA]      PYTHON chooses the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
extra=${1:-}

find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python3.10; do
    if "$candidate" -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' \
      2>/dev/null; then
      echo "$candidate"
      return
    fi
    [[ $candidate != "${PYTHON:-}" ]] || break
  done
  echo "agentic_rl needs Python 3.10, 3.11 or 3.12; set PYTHON to one" >&2
  return 1
}

# Prints where an interpreter's torch is installed, if it is one for an NPU or a GPU.
accelerator_packages() {
  "$1" - <<'PYTHON'
import importlib.util, pathlib
if importlib.util.find_spec("torch"):
    import torch
    if torch.version.cuda or importlib.util.find_spec("torch_npu"):
        print(pathlib.Path(torch.__file__).parents[1])
PYTHON
}

make_venv() {
  local python packages own
  python=$(find_python)
  packages=$(accelerator_packages "$python")
  "$python" -m venv "$venv"
  if [[ -n $packages ]]; then
    echo "Using the torch in $packages" >&2
    # Unlike --system-site-packages, this also reaches a torch in another virtual environment.
    own=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    printf 'import site; site.addsitedir("%s")\n' "$packages" >"$own/accelerator.pth"
  fi
}

pin_own_torch() {
  "$venv/bin/python" - <<'PYTHON'
import importlib.metadata, sys, torch
if torch.__version__ < "2.10":
    sys.exit(f"agentic_rl needs torch 2.10 or newer, and will not replace your {torch.__version__}")
print("torch==" + importlib.metadata.version("torch"))
PYTHON
}

install() {
  local constraints=$root/constraints.txt pip=("$venv/bin/python" -m pip install --quiet)
  # Our pins would replace what a vendor's stack was built against, so then only torch is held.
  # Decided before the first install, as that one may itself bring a CUDA build.
  if [[ ! -f $venv/.installed-base && -n $(accelerator_packages "$venv/bin/python") ]]; then
    pin_own_torch >"$venv/own-torch.txt"
  fi
  [[ ! -s $venv/own-torch.txt ]] || constraints=$venv/own-torch.txt
  "${pip[@]}" --constraint "$constraints" torch
  "${pip[@]}" --constraint "$constraints" --editable "$root${extra:+[$extra]}"
}

stamp=$venv/.installed-${extra:-base}
wanted=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
  echo "Installing into $venv; the first time takes a few minutes" >&2
  [[ -x $venv/bin/pip ]] || make_venv
  install
  echo "$wanted" | tee "$stamp" >"$venv/.installed-base"
fi
