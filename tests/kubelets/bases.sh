#!/bin/bash
# bases.sh DEBIAN ENGINE_PACKAGES PAUSE_ARCHIVE: local stand-ins for the images that a registry would supply.
set -euo pipefail
DEBIAN=$1 PACKAGES=$2 PAUSE=$3
buildah rm --all
buildah rmi --all --force

start() { container=$(buildah from --pull-never "$1"); root=$(buildah mount "$container"); }
finish() { buildah commit --quiet --rm "$container" "localhost/$1"; }

start scratch
cp /usr/bin/busybox "$root"
buildah config --entrypoint '["/busybox", "sleep", "inf"]' "$container"
finish pause
buildah push --quiet localhost/pause "docker-archive:$PAUSE:localhost/pause:latest"

# As python:slim, with pip set to take packages from a folder.
start scratch
cp -a "$DEBIAN/." "$root"
echo 'root:x:0:0::/root:/bin/sh' > "$root/etc/passwd"
chroot "$root" python3 -m compileall -q /usr/lib/python3.11
chroot "$root" python3 -m venv /opt/python
buildah config --env PATH=/opt/python/bin:/usr/bin --env LANG=C.UTF-8 \
    --env PIP_NO_INDEX=1 --env PIP_FIND_LINKS=/wheels "$container"
finish python

# As the makers' image: the engine and none of what only enginefleet needs. Code for GPUs is left out, for its size.
start localhost/python
chroot "$root" python3 -m venv --without-pip /opt/engine
left_out=(./{obstore,xxhash,zstandard}'*' ./torch/include './triton/backends/*/'{bin,lib} './vllm/*.so' ./vllm/vllm-rs)
# tar's status is 1 if an engine that runs meanwhile adds byte code.
{ tar -c -C "$PACKAGES" --anchored "${left_out[@]/#/--exclude=}" . || [ $? = 1 ]; } \
    | tar -x -C "$root/opt/engine/lib/python3.11/site-packages"
buildah config --env PATH=/opt/engine/bin:/usr/bin "$container"
finish vllm
