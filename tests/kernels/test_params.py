"""Python lays a kernel's argument out as the compiler does."""

import struct

import pytest

from flashinfer_moe.jit import GeneratedSource, gen_jit_spec
from flashinfer_moe.kernels.params import Late, Params
from flashinfer_moe.kernels.source import CSRC

STRUCTS = {
    "gemm/params.cuh": ["PerExpert", "GemmParams"],
    "routing/params.cuh": [
        "ChoiceParams",
        "Tiling",
        "SortParams",
        "PresortParams",
        "ConvertParams",
        "RouteParams",
    ],
}


def test_sizes_agree_with_the_compiler():
    lines = [f'#include "{header}"' for header in STRUCTS]
    for header, names in STRUCTS.items():
        for name in names:
            lines.append(
                f"static_assert(sizeof({name}) == {len(Params(header, name).pack().data)});"
            )
    source = GeneratedSource("sizes.cu", "\n".join([*lines, 'extern "C" __global__ void k() {}']))
    spec = gen_jit_spec("param_sizes", [source], extra_include_paths=[CSRC], arch="sm_90a")
    assert "'k'" in spec.build_log


def test_fields_go_in_the_structs_order_with_its_padding():
    argument = Params("routing/params.cuh", "Tiling").pack(cluster=4, step=None, tokens=2, tiles=1)
    assert argument.data == struct.pack("Qiii4x", 1, 2, 0, 4)


def test_late_addresses_are_filled_in_within_nested_structs():
    params = Params("gemm/params.cuh", "GemmParams")
    late = params.pack(scalars=[{}, {"values": Late(1, 8), "stride": 3}], input=Late(0))
    known = params.pack(scalars=[{}, {"values": 2008, "stride": 3}], input=1000)
    assert late.fill([1000, 2000]) == known.data != late.data


def test_an_unknown_field_is_an_error():
    with pytest.raises(KeyError, match="clusters"):
        Params("routing/params.cuh", "Tiling").pack(clusters=1)


def test_a_value_that_its_field_cannot_hold_is_named():
    with pytest.raises(ValueError, match="input_stride is 4294967296, which is more"):
        Params("gemm/params.cuh", "GemmParams").pack(input_stride=2**32)
