#!/bin/bash
# bases.sh DEBIAN PYTHON ENGINE_PYTHON ENGINE_PACKAGES PAUSE_ARCHIVE: local stand-ins for the images that a registry would supply.
set -euo pipefail
DEBIAN=$1 PYTHON=$2 ENGINE_PYTHON=$3 PACKAGES=$4 PAUSE=$5
buildah rm --all
buildah rmi --all --force

start() { container=$(buildah from --pull-never "$1"); root=$(buildah mount "$container"); }
finish() { buildah commit --quiet --rm "$container" "localhost/$1"; }

start scratch
cp /usr/bin/busybox "$root"
buildah config --entrypoint '["/busybox", "sleep", "inf"]' "$container"
finish pause
buildah push --quiet localhost/pause "docker-archive:$PAUSE:localhost/pause:latest"

# With an empty environment of that Python first on the path, and pip set to take packages from a folder.
start_python() {
    start scratch
    cp -a "$DEBIAN/." "$root"
    echo 'root:x:0:0::/root:/bin/sh' > "$root/etc/passwd"
    mkdir -p "$root/opt" && cp -a "$1" "$root/opt/base"
    chroot "$root" /opt/base/bin/python3 -m venv "${@:2}" /opt/python
    buildah config --env PATH=/opt/python/bin:/usr/bin --env LANG=C.UTF-8 \
        --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels "$container"
}

# As python:slim.
start_python "$PYTHON"
finish python

# As the makers' image: the engine and none of what only enginefleet needs. Some code for GPUs is left out, for its size.
start_python "$ENGINE_PYTHON" --without-pip
left_out=(./{obstore,xxhash,zstandard}'*' ./torch/include './triton/backends/*/'{bin,lib} './vllm/*.so' ./vllm/vllm-rs)
# tar's status is 1 if an engine that runs meanwhile adds byte code.
{ tar -c -C "$PACKAGES" --anchored "${left_out[@]/#/--exclude=}" . || [ $? = 1 ]; } \
    | tar -x -C "$root"/opt/python/lib/python3.*/site-packages
finish vllm
