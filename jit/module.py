"""Loads a cubin onto devices and launches its kernels."""

import ctypes
import functools
import threading
from typing import Any

from . import driver
from .driver import check
from .errors import CudaError


class Kernel:
    """A kernel that is loaded on one device, and takes one struct by value."""

    def __init__(self, name: str, function: Any, context: Any, shared_bytes: int) -> None:
        self.name = name
        self.function = function
        self.shared_bytes = shared_bytes
        self._context = context
        self._context_handle = int(context)
        self._cuda = driver.api()

    def launch(
        self,
        blocks: int,
        threads: int,
        stream: int,
        params: bytes,
        *,
        cluster: int = 1,
        dependent: bool = True,
    ) -> None:
        """Queue the kernel on `stream`, from any thread.

        A `dependent` kernel (sm_90 and later) may start before the previous one has ended, and
        must run `griddepcontrol.wait` before it reads that kernel's results.
        """
        cuda = self._cuda
        config = _launch_config(blocks, threads, self.shared_bytes, stream, cluster, dependent)
        # The driver takes an array of pointers to the arguments: here, one pointer.
        pointer = ctypes.c_char_p(params)
        arguments = ctypes.addressof(pointer)
        status, context = cuda.cuCtxGetCurrent()
        if not status and int(context) == self._context_handle:
            result = cuda.cuLaunchKernelEx(config, self.function, arguments, 0)
        else:
            with driver.current(self._context):
                result = cuda.cuLaunchKernelEx(config, self.function, arguments, 0)
        if result[0]:
            raise CudaError(
                f"{result[0].name} on launching {self.name} with {blocks} blocks of {threads} "
                f"threads, clusters of {cluster} and {self.shared_bytes} bytes of shared memory"
            )


class Module:
    """A cubin, which is loaded onto a device when one of its kernels is first asked for there."""

    def __init__(self, name: str, cubin: bytes) -> None:
        self.name = name
        self.cubin = cubin
        self._handles: dict[int, Any] = {}
        self._shared_limits: dict[tuple[str, int], int] = {}
        self._lock = threading.Lock()

    def kernel(self, name: str, device_index: int, shared_bytes: int = 0) -> Kernel:
        """Load an `extern "C"` kernel, to be launched with that much dynamic shared memory."""
        context = driver.primary_context(device_index)
        try:
            with self._lock, driver.current(context):
                function = self._function(name, device_index, shared_bytes)
        except CudaError as error:
            raise CudaError(
                f"cannot load kernel {name} of {self.name} on cuda:{device_index} "
                f"with {shared_bytes} bytes of shared memory: {error}"
            ) from None
        return Kernel(self.name, function, context, shared_bytes)

    def _function(self, name: str, device_index: int, shared_bytes: int) -> Any:
        cuda = driver.api()
        if device_index not in self._handles:
            self._handles[device_index] = check(cuda.cuModuleLoadData(self.cubin))
        function = check(cuda.cuModuleGetFunction(self._handles[device_index], name.encode()))
        # The limit belongs to the function, so lowering it would break an earlier Kernel.
        if shared_bytes > self._shared_limits.get((name, device_index), 0):
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cuda.cuFuncSetAttribute(function, limit, shared_bytes))
            self._shared_limits[name, device_index] = shared_bytes
        return function


@functools.lru_cache(maxsize=4096)
def _launch_config(
    blocks: int, threads: int, shared_bytes: int, stream: int, cluster: int, dependent: bool
) -> Any:
    """A CUlaunchConfig. None is changed once it is made, so threads can share them."""
    cuda = driver.api()
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = cuda.CUstream(stream)
    if attributes := _launch_attributes(cluster, dependent):
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


@functools.cache
def _launch_attributes(cluster: int, dependent: bool) -> list[Any]:
    cuda = driver.api()
    attributes = []
    if cluster > 1:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(attribute)
    if dependent:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = (
            cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        )
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    return attributes
