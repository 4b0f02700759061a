#!/usr/bin/env bash
# Trains on all the nodes of a Slurm job, saves before the time limit, and then queues itself again.
# Usage: sbatch --nodes 4 examples/cluster/slurm.sh --config-path params.yaml [key=value ...]
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# The warning must leave time for a step's training and a checkpoint.
#SBATCH --signal=B:USR1@900
set -euo pipefail

port=${RAY_PORT:-6379}
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
address=$(getent ahostsv4 "$head" | awk 'NR == 1 { print $1 }')
# Whoever can reach an open Ray can run code in it.
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

# Slurm sends SIGTERM to every process of a job that it ends, and saving needs Ray.
start='exec env --block-signal=TERM ray start --block --num-cpus "$(nproc)" "$@"'
setsid bash -c "$start" ray --head --node-ip-address "$address" --port "$port" \
  --include-dashboard false &
first_ray=$!
trap 'kill -KILL -- -$first_ray' EXIT
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --overlap --nodes "$others" --ntasks "$others" --exclude "$head" \
    bash -c "$start" ray --address "$address:$port" &
fi

# A run takes the devices that it finds, so all nodes must have joined.
timeout 600 python - "$address:$port" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
while not ray.is_initialized():
    try:
        ray.init(sys.argv[1], logging_level="ERROR")
    except ConnectionError:
        time.sleep(2)
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(2)
PYTHON

agentic_rl "$@" "cluster.address=$address:$port" &
driver=$!
is_near_limit=false
trap 'is_near_limit=true; kill -TERM $driver' USR1
trap 'kill -TERM $driver' TERM
# A trap ends `wait` early.
while kill -0 $driver 2>/dev/null; do wait $driver || true; done
status=0
wait $driver || status=$?

# Slurm queues a preempted job again by itself, and a cancelled one must stay cancelled.
if ((status == 75)) && $is_near_limit; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
