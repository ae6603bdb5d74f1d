"""Turns a kernel's source file and a variant's settings into a JitSpec."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from flashinfer_moe.jit import GeneratedSource, JitSpec, gen_jit_spec
from flashinfer_moe.kernels.hardware import hardware

CSRC = (Path(__file__).parents[1] / "csrc").resolve()

Setting = bool | int | str


def kernel_spec(
    name: str,
    arch: str,
    source: str,
    config: Mapping[str, Setting] | None = None,
    headers: Sequence[GeneratedSource] = (),
) -> JitSpec:
    """A variant of `source`, a path under csrc/, which gets its settings from "config.cuh".

    There, `{"tile_rows": 64, "number": "Bf16"}` reads `Config::kTileRows` and `Config::Number`.
    """
    members = "".join(f"  {_member(key, value)};\n" for key, value in (config or {}).items())
    settings = GeneratedSource("config.cuh", f"#pragma once\n\nstruct Config {{\n{members}}};\n")
    card = hardware(arch)
    return gen_jit_spec(
        name,
        [CSRC / source, settings, *headers],
        extra_cuda_cflags=[f"-DACTS_AS={card.capability}0"] if card.stands_in else None,
        extra_include_paths=[CSRC],
        arch=card.target,
    )


def camel_case(name: str) -> str:
    """A name as the device code spells it: "fp8_block" is "Fp8Block"."""
    return "".join(word.capitalize() for word in name.split("_"))


def _member(key: str, value: Setting) -> str:
    if isinstance(value, str):
        return f"using {camel_case(key)} = ::{value}"
    return f"static constexpr auto k{camel_case(key)} = {str(value).lower()}"
