#!/bin/bash
# enclosure.sh STATE TOOLS STORAGE: namespaces and cgroups with no link to the host's, for as long as stdin is open.
# So whatever ends the test, SIGKILL included, ends all that runs in here and removes STATE.
set -euo pipefail
STATE=$1 TOOLS=$2 STORAGE=$3

if [ $$ = 1 ]; then
    for folder in usr etc; do mount -t overlay -o "ro,lowerdir=$TOOLS/$folder:/$folder" overlay /$folder; done
    mount -t tmpfs tmpfs /run
    mount --bind "$STORAGE" /var/lib
    ip link set lo up
    ip link add switch type bridge
    ip address add 10.200.0.1/24 dev switch
    ip link set switch up
    echo ready
    while read -r _; do :; done
    exit
fi

clean_up() {
    while read -r cgroup; do find "$cgroup" -depth -type d -delete; done < "$STATE/cgroups"
    rm -rf --one-file-system "$STATE"
}
: > "$STATE/cgroups"
trap clean_up EXIT
# Below the caller's own, whose limits then still apply.
for kind in cpu cpuacct cpuset memory devices freezer blkio pids systemd; do
    own=$(sed -En "s/^[0-9]+:([^:]*[,=])?$kind(,[^:]*)?://p" /proc/self/cgroup)
    for node in 1 2; do
        cgroup=/sys/fs/cgroup/$kind$own/$(basename "$STATE")-$node
        [ -d "$cgroup" ] || { mkdir "$cgroup"; echo "$cgroup" >> "$STATE/cgroups"; }
        if [ $kind = cpuset ]; then
            for file in cpuset.cpus cpuset.mems; do cat "$cgroup/../$file" > "$cgroup/$file"; done
        fi
    done
done
unshare --mount --net --ipc --pid --fork --kill-child --mount-proc bash "$0" "$@"
