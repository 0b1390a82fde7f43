#!/bin/bash
# node.sh STATE NUMBER PAUSE_ARCHIVE: a node with containerd, kube-proxy and a kubelet. It runs inside the enclosure.
set -euo pipefail
STATE=$1 N=$2 PAUSE=$3
cd "$STATE/node-$N"

if [ $$ != 1 ]; then
    ip netns add "node-$N"
    ip link add "port-$N" master switch up type veth peer name eth0 netns "node-$N"
    ip route add "10.244.$N.0/24" via "10.200.0.1$N"
    for cgroup in $(grep -e "-$N\$" "$STATE/cgroups"); do echo $$ > "$cgroup/cgroup.procs"; done
    exec nsenter --net="/run/netns/node-$N" \
        unshare --mount --uts --ipc --cgroup --pid --fork --kill-child --mount-proc bash "$0" "$@"
fi

hostname "node-$N"
ip link set lo up
ip address add "10.200.0.1$N/24" dev eth0
ip link set eth0 up
ip route add "10.244.$((3 - N)).0/24" via "10.200.0.1$((3 - N))"
ip route add 10.96.0.0/16 via 10.200.0.1  # kube-proxy sees only packets that have a route. There is no default one.
echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/bridge/bridge-nf-call-iptables

mount -t tmpfs tmpfs /run
for folder in lib log; do mkdir $folder; mount --bind $folder /var/$folder; done

# Mounted anew, the hierarchies show this node's cgroups alone.
hierarchies=$(cut -d: -f2 /proc/self/cgroup)
umount --recursive /sys
mount -t sysfs sysfs /sys
mount -o remount,bind,ro /sys
mount -t tmpfs tmpfs /sys/fs/cgroup
for kinds in $hierarchies; do
    mkdir "/sys/fs/cgroup/${kinds#name=}"
    mount -t cgroup -o "${kinds/name=/none,name=}" cgroup "/sys/fs/cgroup/${kinds#name=}"
done

# A kubelet would set these for the whole machine. It finds what it wants in plain files instead.
mount --bind /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,ro /proc/sys
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" > "$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done
mount --make-rshared /

containerd --config containerd.toml &> containerd.log &
until ctr --namespace k8s.io images import "$PAUSE"; do sleep 0.5; done
kube-proxy --kubeconfig "$STATE/kubeconfig" --proxy-mode nftables --cluster-cidr 10.244.0.0/16 --oom-score-adj 0 \
    --conntrack-max-per-core 0 --conntrack-tcp-timeout-established 0 --conntrack-tcp-timeout-close-wait 0 \
    &> kube-proxy.log &
kubelet --config kubelet.json --kubeconfig "$STATE/kubeconfig" --node-ip "10.200.0.1$N" &> kubelet.log &
wait
