"""The quantiser kernels really compile. Their results are tested with FlashInfer's quantisers."""

import pytest

from flashinfer_moe import jit
from flashinfer_moe.kernels.quantize import quantizer_specs


@pytest.mark.parametrize(
    ("arch", "count"), [("sm_80", 2), ("sm_89", 6), ("sm_90a", 6), ("sm_120a", 6)]
)
def test_every_variant_compiles_without_spills(arch, count):
    specs = quantizer_specs(arch)
    assert len({spec.name for spec in specs}) == count
    jit.build_jit_specs(specs)
    for spec in specs:
        assert jit.performance_problems(spec.build_log) == []
