"""Launches that are packed once, and queued many times with other addresses.

All that the driver reads lies in one block of memory: arguments, configurations and the pointers
between them. Queueing copies the block, fills in the late addresses, and calls the driver
through ctypes, which costs less than cuda-bindings' conversions.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import driver
from .errors import CudaError
from .module import Kernel

_ALIGNMENT = 64  # of a tensor map
_QUEUE_WORDS = 8192
# A CUlaunchConfig, two CUlaunchAttributes, and an array of one pointer to the argument.
_HEADER = struct.Struct("7I4xQQI4x" + "I4x3I52x" * 2 + "Q48x")
_STREAM_AT, _ATTRIBUTES_AT, _POINTER_AT, _CONFIG_BYTES = 32, 40, 200, 56
_CLUSTER_DIMENSION, _DEPENDENT_LAUNCH = 4, 6
_STREAM, _BLOCK = -2, -1  # these follow the caller's addresses


class Late(NamedTuple):
    """An address that is known only at launch: `offset` bytes past one of the caller's."""

    base: int
    offset: int = 0

    def plus(self, offset: int) -> Late:
        return Late(self.base, self.offset + offset)


class Argument(NamedTuple):
    """A packed struct. Its late pointers and tensor maps are listed by their positions."""

    data: bytes
    pointers: Sequence[tuple[int, Late]] = ()
    tensor_maps: Sequence[tuple[int, Late]] = ()


class Grid(NamedTuple):
    blocks: int
    threads: int
    cluster: int = 1
    rows: int = 1  # of `blocks` each
    shared_bytes: int | None = None  # if less than the kernel was loaded for


class Chain:
    """Kernels of one device that are queued in order, with no other chain's between them.

    `dependent` kernels (sm_90 and later) may start before the previous one has ended, and must run
    `griddepcontrol.wait` before they read its results.
    """

    def __init__(self, launches: Iterable[tuple[Kernel, Grid, Argument]], dependent: bool) -> None:
        block, pointers = bytearray(), []
        self._launches: list[tuple[int, Kernel, Grid]] = []
        self._tensor_maps: list[tuple[int, Late]] = []
        for kernel, grid, argument in launches:
            start, data = len(block), len(block) + _HEADER.size
            block += _header(kernel, grid, dependent) + argument.data
            block += bytes(-len(block) % _ALIGNMENT)
            pointers += [(data + at, *late) for at, late in argument.pointers]
            pointers += [
                (start + _STREAM_AT, _STREAM, 0),
                (start + _ATTRIBUTES_AT, _BLOCK, start + _CONFIG_BYTES),
                (start + _POINTER_AT, _BLOCK, data),
            ]
            self._tensor_maps += [(data + at, late) for at, late in argument.tensor_maps]
            self._launches.append((start, kernel, grid))
        self._device_index = self._launches[0][1].device_index
        self._words = memoryview(block).cast("q")
        self._pointers = [(at // 8, base, offset) for at, base, offset in pointers]
        self.nbytes = len(block) + 128 * len(pointers) + 512 * len(self._launches)

    def queue(self, addresses: Sequence[int], stream: int) -> None:
        """From any thread, in the current context if that is one of the kernels' device."""
        queue = _queue_of(self._device_index, stream)
        with queue.lock:
            if not _api().cuCtxGetDevice(queue.device) and queue.device[0] == self._device_index:
                return self._queue(queue, addresses, stream)
            with driver.current(driver.primary_context(self._device_index)):
                return self._queue(queue, addresses, stream)

    def _queue(self, queue: _Queue, addresses: Sequence[int], stream: int) -> None:
        cuda, size = _api(), len(self._words)
        if size > _QUEUE_WORDS:
            queue = _Queue(size)
        words, block = queue.words, queue.address
        words[:size], late = self._words, (*addresses, stream, block)
        for at, base, offset in self._pointers:  # between other work, NumPy takes longer to warm up
            words[at] = late[base] + offset
        for at, (base, offset) in self._tensor_maps:
            if status := cuda.cuTensorMapReplaceAddress(block + at, addresses[base] + offset):
                raise CudaError(f"{driver.api().CUresult(status).name} on moving a tensor map")
        for at, kernel, grid in self._launches:
            at += block
            if status := cuda.cuLaunchKernelEx(at, kernel.handle, at + _POINTER_AT, None):
                raise CudaError(
                    f"{driver.api().CUresult(status).name} on launching {kernel.name} with "
                    f"{grid.blocks} blocks of {grid.threads} threads, clusters of {grid.cluster} "
                    f"and {kernel.shared_bytes} bytes of shared memory"
                )


class _Queue:
    """A stream's lock, and the memory in which its holder lays a chain out."""

    def __init__(self, words: int = _QUEUE_WORDS) -> None:
        self.lock, self.device = threading.Lock(), (ctypes.c_int * 1)()
        memory = ctypes.create_string_buffer(8 * words + _ALIGNMENT)
        skipped = -ctypes.addressof(memory) % _ALIGNMENT
        self.address = ctypes.addressof(memory) + skipped
        self.words = memoryview(memory).cast("B")[skipped : skipped + 8 * words].cast("q")


_queues: dict[tuple[int, int], _Queue] = {}


def _queue_of(device: int, stream: int) -> _Queue:
    """One for each stream, since a launch may block until another stream has been fed."""
    return _queues.get((device, stream)) or _queues.setdefault((device, stream), _Queue())


def _header(kernel: Kernel, grid: Grid, dependent: bool) -> bytes:
    attributes = [_CLUSTER_DIMENSION, grid.cluster, 1, 1] * (grid.cluster > 1)
    attributes += [_DEPENDENT_LAUNCH, 1, 0, 0] * dependent
    shared_bytes = kernel.shared_bytes if grid.shared_bytes is None else grid.shared_bytes
    sizes = (grid.blocks, grid.rows, 1, grid.threads, 1, 1, shared_bytes)
    return _HEADER.pack(*sizes, 0, 0, len(attributes) // 4, *(attributes + [0] * 8)[:8], 0)


@functools.cache
def _api() -> ctypes.CDLL:
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.cuLaunchKernelEx.argtypes = [ctypes.c_void_p] * 4
    cuda.cuTensorMapReplaceAddress.argtypes = [ctypes.c_void_p] * 2
    return cuda
