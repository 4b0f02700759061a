#!/usr/bin/env bash
# Builds the wheel and the source tarball in output/. PYTHON chooses the interpreter.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT
"${PYTHON:-python3}" -m venv "$tools"
"$tools/bin/python" -m pip install --quiet build
"$tools/bin/python" -m build --outdir "$root/output" "$root"
