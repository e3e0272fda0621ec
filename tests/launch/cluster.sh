# Usage: cluster.sh PACKAGES namespaces|slurm|loopback
# Makes the test hosts node1 to node3 in the current folder, prints "ready", and keeps them until its input closes.
# PACKAGES holds the unpacked Debian packages of sshd and Slurm.
#
# With namespaces, run it as the first process of new PID, mount, network and UTS namespaces, so that all it makes
# goes with it. Every host name resolves to loopback, and every node has a bridge with the same address.
set -eu
packages=$1 mode=$2
PATH=$PATH:/usr/sbin:/sbin

ssh-keygen -q -t ed25519 -N '' -f key
echo "* $(cat key.pub)" >known_hosts
cat >sshd_config <<END
HostKey $PWD/key
AuthorizedKeysFile $PWD/key.pub
StrictModes no
PidFile none
SetEnv XDG_STATE_HOME=$PWD
END
cat >ssh_config <<END
IdentityFile $PWD/key
UserKnownHostsFile $PWD/known_hosts
KexAlgorithms curve25519-sha256
END

if [[ $mode == loopback ]]; then
    libraries=$(echo "$packages"/usr/lib/*-linux-gnu)
    echo "ProxyCommand env LD_LIBRARY_PATH=$libraries $packages/usr/sbin/sshd -i -f $PWD/sshd_config" >>ssh_config
    echo ready
    exec cat
fi

mount -t overlay -o "lowerdir=$packages/usr:/usr" overlay /usr
mount -t tmpfs tmpfs /run
mkdir /run/{sshd,etc,home}
printf 'root:x:0:0::/run/home:/bin/bash\nsshd:x:99:99::/run/sshd:/bin/false\n' >/run/etc/passwd
echo 'root:*:::::::' >/run/etc/shadow
echo '127.0.0.1 localhost head node1 node2 node3' >/run/etc/hosts
mount -t overlay -o lowerdir=/run/etc:/etc overlay /etc
hostname head

cat >slurm.conf <<END
ClusterName=test
SlurmctldHost=head(198.51.100.254)
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
StateSaveLocation=/run/slurm
SlurmdSpoolDir=/run/slurm/%n
SlurmdPidFile=/run/slurm/%n.pid
MailProg=/bin/true
NodeName=node[1-3] NodeAddr=198.51.100.[1-3] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
export SLURM_CONF=$PWD/slurm.conf

ip link set lo up
ip link add switch type bridge
ip address add 198.51.100.254/24 dev switch
ip link set switch up
if [[ $mode == slurm ]]; then
    slurmctld-wlm -D >slurmctld.log 2>&1 &
    until scontrol ping >/dev/null 2>&1 || ((SECONDS > 60)); do sleep 0.05; done
fi
for number in 1 2 3; do
    node=node$number
    ip netns add $node
    ip link add $node master switch up type veth peer name cable netns $node
    ip -n $node -batch - <<END
link set lo up
link add bridge0 type bridge
address add 203.0.113.1/24 dev bridge0
link set bridge0 up
address add 198.51.100.$number/24 dev cable
link set cable up
END
    printf 'Host %s\nHostName 198.51.100.%s\n' $node $number >>ssh_config
    daemon="/usr/sbin/sshd -f $PWD/sshd_config -E $PWD/$node.log -D"
    [[ $mode == slurm ]] && daemon="slurmd-wlm -D -N $node -d /usr/sbin/slurmstepd-wlm"
    nsenter --net=/run/netns/$node unshare --uts sh -c "hostname $node; exec $daemon" >>$node.log 2>&1 &
done

is_up() {
    if [[ $mode == slurm ]]; then
        [[ $(sinfo --noheader --states idle --responding --format %D) == 3 ]]
    else
        [[ $(cat node?.log | grep -c 'listening on 0.0.0.0') == 3 ]]
    fi
}
until is_up; do
    ((SECONDS < 60)) || { tail ./*.log >&2 && exit 1; }
    sleep 0.05
done
echo ready
# Unlike cat, the shell reaps the orphans that come to it.
read -r || true
