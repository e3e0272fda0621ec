# Usage: two_nodes.sh N COMMAND...
# Runs N ranks on two nodes that are network namespaces joined by one cable. Run it under `unshare`, in network and
# mount namespaces of its own. Both nodes have the same host name, and a bridge with the same address.
n=$1
shift
PATH=$PATH:/usr/sbin:/sbin
mount -t tmpfs tmpfs /run
for node in 1 2; do
    ip netns add node$node
    ip -n node$node link set lo up
    ip -n node$node link add bridge0 type veth peer name bridge1
    ip -n node$node address add 203.0.113.1/24 dev bridge0
    ip -n node$node link set bridge0 up
done
ip link add cable netns node1 type veth peer name cable netns node2
for node in 1 2; do
    ip -n node$node address add 198.51.100.$node/24 dev cable
    ip -n node$node link set cable up
done

export PATH IN_NAMESPACE=1 TORCHELASTIC_RUN_ID=test WORLD_SIZE="$n"
for rank in $(seq 0 $((n - 1))); do
    RANK=$rank ip netns exec node$((1 + 2 * rank / n)) "$@" &
done
wait
