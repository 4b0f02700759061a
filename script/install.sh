#!/usr/bin/env bash
# Makes .venv and installs the project into it, unless that is already done.
# Usage: script/install.sh [dev] [vllm] [sglang] [verifiers] [openenv]
# The last three each get a .venv-NAME, and asking only for those leaves .venv as it is.
# PYTHON chooses the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=$root/.venv
sglang_venv=$root/.venv-sglang
vllm_version=0.23.0
sglang_version=0.5.23

# Prints a Python from 3.$1 to 3.12.
find_python() {
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.12 python3.11 python3.10; do
    if "$candidate" -c "import sys; sys.exit(not (3, $1) <= sys.version_info[:2] <= (3, 12))" \
      2>/dev/null; then
      echo "$candidate"
      return
    fi
    [[ $candidate != "${PYTHON:-}" ]] || break
  done
  echo "$2; set PYTHON to one" >&2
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
  python=$(find_python 10 "agentic_rl needs Python 3.10, 3.11 or 3.12")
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

pip_with_pins() {
  # Our pins would replace what a vendor's stack was built against, so then only torch is held.
  local pins=$root/constraints.txt
  [[ ! -s $venv/own-torch.txt ]] || pins=$venv/own-torch.txt
  "$venv/bin/python" -m pip "$1" --quiet --constraint "$pins" "${@:2}"
}

install_base() {
  [[ -x $venv/bin/pip ]] || make_venv
  # Decided before the first install, as that one may itself bring a CUDA build.
  if [[ ! -f $venv/.installed-base && -n $(accelerator_packages "$venv/bin/python") ]]; then
    pin_own_torch >"$venv/own-torch.txt"
  fi
  pip_with_pins install torch
  pip_with_pins install --editable "$root"
}

install_dev() {
  pip_with_pins install --editable "$root[dev]"
}

install_vllm() {
  if [[ $("$venv/bin/python" -m pip show vllm 2>&1) == *"Version: $vllm_version"* ]]; then
    return
  elif "$venv/bin/python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    # Its kernels need the torch that they were built with, so only the user's own is held.
    touch "$venv/own-torch.txt"
    "$venv/bin/python" -m pip install --constraint "$venv/own-torch.txt" "vllm==$vllm_version"
    pin_own_torch >"$venv/own-torch.txt"
  else
    install_vllm_without_kernels
  fi
}

# The official source, built for no device, is plain Python and accepts any torch.
install_vllm_without_kernels() {
  pip_with_pins install 'setuptools>=77.0.3,<81' setuptools-scm setuptools-rust wheel
  # CARGO=false skips an optional HTTP front end that takes minutes to compile.
  CARGO=false VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$vllm_version \
    pip_with_pins wheel --no-deps --no-build-isolation --no-binary vllm \
    --wheel-dir "$venv/wheels" "vllm==$vllm_version"
  pip_with_pins install "$venv"/wheels/vllm-"$vllm_version"-*.whl
}

# The project is not installed there, as a run lends SGLang's processes its own code.
install_sglang() {
  local python pip=("$sglang_venv/bin/python" -m pip install --quiet)
  if type npu-smi &>/dev/null; then
    echo "install.sh: SGLang has no wheel for Ascend; build it, and set rollout.python" >&2
    exit 1
  fi
  if [[ ! -x $sglang_venv/bin/pip ]]; then
    python=$(find_python 11 "SGLang needs Python 3.11 or 3.12")
    "$python" -m venv "$sglang_venv"
  fi
  if nvidia-smi -L &>/dev/null; then
    "${pip[@]}" "sglang==$sglang_version" "$(grep ^llguidance== "$root/constraints.txt")"
  else
    "${pip[@]}" --constraint "$root/constraints.txt" --requirement "$root/script/sglang-cpu.txt" \
      --no-warn-conflicts
    "${pip[@]}" --no-deps "sglang==$sglang_version" xgrammar==0.2.7 apache-tvm-ffi==0.1.11
  fi
}

install_hub() {
  local python own=$root/.venv-$1
  if [[ ! -x $own/bin/pip ]]; then
    python=$(find_python 11 "$1 needs Python 3.11 or 3.12")
    "$python" -m venv "$own"
  fi
  "$own/bin/python" -m pip install --quiet --no-deps --requirement "$root/script/$1.txt"
}

install_verifiers() { install_hub verifiers; }
install_openenv() { install_hub openenv; }

parts=(base "$@")
[[ ! "$* " =~ ^((sglang|verifiers|openenv)\ )+$ ]] || parts=("$@")
for part in "${parts[@]}"; do
  if [[ ! $part =~ ^(base|dev|vllm|sglang|verifiers|openenv)$ ]]; then
    echo "install.sh: unknown part '$part'; the choices are dev, vllm, sglang, verifiers and openenv" >&2
    exit 2
  fi
  target=$venv lists=$root/pyproject.toml
  [[ $part != sglang ]] || target=$sglang_venv lists=$root/script/sglang-cpu.txt
  [[ ! $part =~ ^(verifiers|openenv)$ ]] || target=$root/.venv-$part lists=$root/script/$part.txt
  wanted=$(cat "$lists" "$root/constraints.txt" | cksum) stamp=$target/.installed-$part
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing $part into $target; the first time takes a few minutes" >&2
    "install_$part"
    echo "$wanted" >"$stamp"
  fi
done
