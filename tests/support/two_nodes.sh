#!/usr/bin/env bash
# Runs a command on the first of two Ray nodes, each in its own network namespace, with one CPU.
# The second node cannot see HIDDEN_FOLDER. Neither has a route out, and both end with the command.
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

unshare --net --mount sleep infinity &
second=$!
while [[ $(readlink /proc/$second/exe) != */sleep ]]; do sleep 0.05; done
on_second() { nsenter --target $second --net --mount "$@"; }
on_second mount -t tmpfs none "$1"
on_second mount -t tmpfs none "$HOME"
on_second mount -t tmpfs none /dev/shm # by which vLLM tells nodes apart

ip link add wire type veth peer name wire netns $second
connect='ip link set lo up && ip address add $0/24 dev wire && ip link set wire up'
bash -c "$connect" 192.0.2.1
on_second bash -c "$connect" 192.0.2.2

node=(--num-cpus 1 --object-store-memory 100000000 --disable-usage-stats)
ray start --head --node-ip-address 192.0.2.1 --include-dashboard false "${node[@]}" >&2
on_second ray start --address 192.0.2.1:6379 --node-ip-address 192.0.2.2 "${node[@]}" >&2
"${@:2}"
