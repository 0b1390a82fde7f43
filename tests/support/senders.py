"""Rank 0 of a stock trainer's group, made as the engines' clients make it. It uses none of our code."""

import ctypes
import os
import pickle
import secrets
import socket
from datetime import timedelta
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

HOST = "127.0.0.1"
_TIMEOUT = timedelta(seconds=60)


def columns(pairs):
    """Names, dtypes and shapes."""
    return (
        [name for name, _ in pairs],
        [str(tensor.dtype).removeprefix("torch.") for _, tensor in pairs],
        [list(tensor.shape) for _, tensor in pairs],
    )


def _bytes(tensor):
    return tensor.detach().reshape(-1).view(torch.uint8)


def one_by_one(tensors):
    return [tensor.detach() for tensor in tensors]


def joined(tensors, limit):
    """vLLM's packing up to 0.34, and with no limit SGLang's flattened bucket."""
    buckets = [[]]
    for tensor in tensors:
        if sum(map(len, buckets[-1])) > limit:
            buckets.append([])
        buckets[-1].append(_bytes(tensor))
    return [torch.cat(bucket) for bucket in buckets]


def aligned(tensors, limit):
    """vLLM's packing from 0.35 on."""
    data, is_padding = [], []
    for tensor in map(_bytes, tensors):
        data += [tensor, torch.zeros(-len(tensor) % 16, dtype=torch.uint8)]
        is_padding += [
            torch.zeros(len(tensor), dtype=torch.bool),
            torch.ones(len(data[-1]), dtype=torch.bool),
        ]
    cuts = zip(*(torch.cat(parts).split(limit // 16 * 16) for parts in (data, is_padding)), strict=True)
    return [cut[: len(cut) - int(padding[-16:].sum())] for cut, padding in cuts if len(cut)]


class Sender:
    """It has a port at once, but answers there only when it joins, which blocks until all ranks have."""

    def __init__(self, backend="gloo"):
        self.backend, self.name = backend, f"group-{secrets.token_hex(4)}"
        self._device = torch.device("cuda:0" if backend == "nccl" else "cpu")
        self._socket = socket.socket()
        self._socket.bind((HOST, 0))
        self.port = self._socket.getsockname()[1]
        self._group = self._store = None

    def join(self, size):
        with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            self._join(size)

    def _listen(self, size):
        self._socket.listen()
        self._store = dist.TCPStore(
            HOST, self.port, size, True, _TIMEOUT, master_listen_fd=self._socket.detach()
        )

    def send(self, broadcasts):
        for tensor in broadcasts:
            self._group.broadcast(tensor.to(self._device), 0).wait()

    def close(self):
        if self._group and self.backend == "nccl":
            self._group.abort()
        self._socket.close()
        self._group = self._store = None


class SglangSender(Sender):
    wire = "sglang"

    def _join(self, size):
        self._listen(size)
        store = dist.PrefixStore(self.name, self._store)
        self._group, _ = distributed_c10d._new_process_group_helper(
            size, 0, [], dist.Backend(self.backend), store, self.name, timeout=_TIMEOUT
        )

    def close(self):
        # torch would keep its sockets open, and destroys only the groups of a process with a default one.
        world = distributed_c10d._world
        own = [each for each in vars(world).values() if isinstance(each, dict)]
        for table in (world.pg_map, world.pg_names, world.pg_backend_config, world.pg_to_tag, *own):
            table.pop(self._group, None)
        for groups in world.tags_to_pg.values():
            groups[:] = [group for group in groups if group is not self._group]
        if self._group:
            distributed_c10d._unregister_process_group(self.name)
        super().close()


class NcclId(ctypes.Structure):
    _fields_ = [("internal", ctypes.c_byte * 128)]


class VllmSender(Sender):
    wire = "vllm"

    def _join(self, size):
        self._listen(size)
        if self.backend == "nccl":
            self._group = _BareNccl(self._store, size)
        else:
            self._group = dist.ProcessGroupGloo(self._store, 0, size, _TIMEOUT)
        self._group.allreduce([torch.zeros(1, device=self._device)]).wait()


class _BareNccl:
    """NCCL without torch's process groups, as vLLM calls it."""

    _UINT8, _FLOAT32, _SUM = 1, 7, 0

    def __init__(self, store, size):
        torch.zeros(1, device="cuda:0")  # NCCL takes the thread's current context.
        self._library, self._handle, own = ctypes.CDLL("libnccl.so.2"), ctypes.c_void_p(), NcclId()
        assert self._library.ncclGetUniqueId(ctypes.byref(own)) == 0
        store.set("broadcast_from/0/0", pickle.dumps(own))
        assert self._library.ncclCommInitRank(ctypes.byref(self._handle), size, own, 0) == 0

    def _call(self, function, tensor, count, *options):
        data = ctypes.c_void_p(tensor.data_ptr())
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert function(data, data, ctypes.c_size_t(count), *options, self._handle, stream) == 0
        return self

    def allreduce(self, tensors):
        return self._call(self._library.ncclAllReduce, tensors[0], 1, self._FLOAT32, self._SUM)

    def broadcast(self, tensor, root):
        return self._call(self._library.ncclBroadcast, tensor, tensor.nbytes, self._UINT8, root)

    def wait(self):
        torch.cuda.current_stream().synchronize()

    def abort(self):
        assert self._library.ncclCommAbort(self._handle) == 0
