#!/usr/bin/env bash
# Installs what is missing, then runs pytest with these arguments. Quick subset: -n 2 -m 'not slow'
set -euo pipefail
cd "$(dirname "$0")/.."
script/install.sh dev vllm sglang verifiers openenv
exec .venv/bin/python -m pytest "$@"
