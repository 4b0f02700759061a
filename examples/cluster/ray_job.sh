#!/usr/bin/env bash
# Submits a run to a Ray cluster's job server. The config and all that it names must be on storage
# that every node sees; the run sends the agent's folder to its workers by itself. Ray's own
# variables, such as RAY_AUTH_TOKEN, give the cluster's token.
# Usage: examples/cluster/ray_job.sh http://HEAD:8265 /shared/params.yaml [key=value ...]
set -euo pipefail

# `ray job stop` sends SIGTERM, and by default kills the job 3 s later, before it has saved.
# That limit is RAY_JOB_STOP_WAIT_TIME_S.
exec ray job submit --address "$1" \
  --runtime-env-json '{"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "900"}}' \
  -- agentic_rl --config-path "$2" cluster.address=auto "${@:3}"
