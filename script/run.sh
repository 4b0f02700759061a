#!/usr/bin/env bash
# Installs what is missing, then runs `agentic_rl` with these arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/script/install.sh"
exec "$root/.venv/bin/agentic_rl" "$@"
