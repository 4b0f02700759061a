#!/usr/bin/env bash
# Runs a command on the first of two Ray nodes, each in its own network namespace, with one CPU.
# The second node cannot see HIDDEN_FOLDER. Neither has a route out, and both end with the command.
# They have the labels kind=first and kind=second. With THIRD_NODE set, one with no CPU joins them,
# as kind=third; it is like the second.
# Usage: two_nodes.sh HIDDEN_FOLDER COMMAND...
set -euo pipefail
if [[ $$ != 1 ]]; then
  exec unshare --map-root-user --net --pid --fork --kill-child --mount-proc "$0" "$@"
fi

HOME=$(mktemp -d)
RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
export HOME RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=$HOME
unset GLOO_SOCKET_IFNAME
mount -t tmpfs none "$HOME"
echo '{}' >"$HOME/ray_bootstrap_config.yaml" # or Ray asks for cloud metadata

connect='ip link set lo up && ip address add $0/24 dev wire && ip link set wire up'
node=(--object-store-memory 100000000 --disable-usage-stats)
hidden=$1

add_node() { # NUMBER KIND CPUS
  unshare --net --mount sleep infinity &
  local holder=$! address=192.0.2.$1
  local there=(nsenter --target "$holder" --net --mount)
  while [[ $(readlink "/proc/$holder/exe") != */sleep ]]; do sleep 0.05; done
  for folder in "$hidden" "$HOME" /dev/shm; do # vLLM tells nodes apart by the last
    "${there[@]}" mount -t tmpfs none "$folder"
  done
  ip link add "to_$2" up master wire type veth peer name wire netns "$holder"
  "${there[@]}" bash -c "$connect" "$address"
  "${there[@]}" ray start --address 192.0.2.1:6379 --node-ip-address "$address" \
    --labels "kind=$2" --num-cpus "$3" "${node[@]}" >&2
}

ip link add wire address 02:00:00:00:00:01 type bridge
bash -c "$connect" 192.0.2.1
ray start --head --node-ip-address 192.0.2.1 --include-dashboard false \
  --labels kind=first --num-cpus 1 "${node[@]}" >&2
add_node 2 second 1
[[ -z ${THIRD_NODE-} ]] || add_node 3 third 0
"${@:2}"
