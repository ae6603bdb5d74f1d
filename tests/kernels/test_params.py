"""Python lays a kernel's argument out as the compiler does."""

import struct

import pytest

from flashinfer_moe.jit import GeneratedSource, gen_jit_spec
from flashinfer_moe.kernels.params import Params
from flashinfer_moe.kernels.source import CSRC

STRUCTS = {
    "gemm/params.cuh": ["PerExpert", "GemmParams"],
    "routing/params.cuh": [
        "ChoiceParams",
        "Tiling",
        "SortParams",
        "PrefetchParams",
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
                f"static_assert(sizeof({name}) == {len(Params(header, name).pack_some())});"
            )
    source = GeneratedSource("sizes.cu", "\n".join([*lines, 'extern "C" __global__ void k() {}']))
    spec = gen_jit_spec("param_sizes", [source], extra_include_paths=[CSRC], arch="sm_90a")
    assert "'k'" in spec.build_log


def test_fields_go_in_the_structs_order_with_its_padding():
    packed = Params("routing/params.cuh", "Tiling").pack(cluster=4, step=3, tokens=2, tiles=1)
    assert packed == struct.pack("Qiii4x", 1, 2, 3, 4)


def test_a_missing_or_unknown_field_is_an_error():
    tiling = Params("routing/params.cuh", "Tiling")
    with pytest.raises(KeyError, match="cluster"):
        tiling.pack(tiles=1, tokens=2, step=3)
    with pytest.raises(struct.error):
        tiling.pack_some(clusters=1)
