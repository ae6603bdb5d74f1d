"""A GPU, its current stream, and addresses on it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from flashinfer_moe.jit import parse_arch


class Device(NamedTuple):
    number: int
    arch: str
    multiprocessors: int

    @property
    def stream(self) -> int:
        # What Triton and Inductor use too: `torch.cuda.current_stream` takes ten times as long.
        return torch._C._cuda_getCurrentRawStream(self.number)


@functools.cache
def device_of(device: torch.device) -> Device:
    properties = torch.cuda.get_device_properties(device)
    arch = parse_arch((properties.major, properties.minor))
    return Device(device.index, arch, properties.multi_processor_count)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def aligned_address(name: str, tensor: Tensor, alignment: int = 16) -> int:
    start = tensor.data_ptr()
    if start % alignment:
        raise ValueError(
            f"{name} starts {start % alignment} bytes past a multiple of {alignment}; "
            "expected an aligned tensor, as `.clone()` gives"
        )
    return start
