#!/bin/bash
# Checks that two torchrun ranks in two network namespaces give one process's bits. It needs Linux and iproute2.
# benchmarks/two_machines.sh EXPERIMENT [OPTION ...]
set -euo pipefail
if [ -z "${INSIDE:-}" ]; then  # Whatever it sets up goes with these outer namespaces.
    INSIDE=1 exec unshare --map-root-user --net --mount "$0" "$@"
fi
mount -t tmpfs none /run
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT
ip link add wire0 type veth peer name wire1
for rank in 0 1; do
    ip netns add machine$rank
    ip link set wire$rank netns machine$rank
    ip -n machine$rank address add 10.0.0.$((rank + 1))/24 dev wire$rank
    ip -n machine$rank link set wire$rank up
    ip -n machine$rank link set lo up
done
for rank in 0 1; do
    ip netns exec machine$rank python -m torch.distributed.run --nnodes 2 --node-rank $rank \
        --master-addr 10.0.0.1 -m fedtide simulate "$@" --out "$out/rank$rank" &
done
wait -n
wait -n
python -m fedtide simulate "$@" --workers 1 --out "$out/alone"
grep '"workers"' "$out/rank0/run.json"
echo "Rank 1 sent $(ip netns exec machine1 cat /sys/class/net/wire1/statistics/tx_bytes) bytes."
cmp "$out"/{rank0,alone}/model.safetensors
echo "The models are the same, bit for bit."
