"""Writes the wgmma wrappers, whose operand lists are too long and too many to keep by hand."""

from collections.abc import Iterable

from flashinfer_moe.jit import GeneratedSource


def wgmma_header(operand: str, widths: Iterable[int], from_registers: bool) -> GeneratedSource:
    """Defines `wgmma<N>` of ptx/wgmma.cuh for a PTX type: "bf16", "f16" or "e4m3"."""
    text = "".join(_wrapper(operand, width, from_registers) for width in widths)
    return GeneratedSource("wgmma_instructions.cuh", text)


def _wrapper(operand: str, width: int, from_registers: bool) -> str:
    sums = [f'"+f"(d[{i}])' for i in range(width // 2)]
    a = [f'"r"(a[{i}])' for i in range(4)] if from_registers else ['"l"(a)']
    numbers = [f"%{i}" for i in range(len(sums) + len(a) + 2)]
    d_list, a_list = ", ".join(numbers[: len(sums)]), ", ".join(numbers[len(sums) : -2])
    # After the two signs, 16-bit types have a transpose flag for each operand in shared memory.
    flags = "1, 1" + ("" if operand == "e4m3" else ", 0" if from_registers else ", 0, 0")
    shape = f"m64n{width}k{32 if operand == 'e4m3' else 16}"
    a_type, a_operand = ("const u32*", f"{{{a_list}}}") if from_registers else ("u64", a_list)
    return f"""
template <>
DEVICE void wgmma<{width}>(float* d, {a_type} a, u64 b, bool accumulate) {{
  asm volatile(
      "{{ .reg .pred accumulate; setp.ne.b32 accumulate, {numbers[-1]}, 0;"
      "wgmma.mma_async.sync.aligned.{shape}.f32.{operand}.{operand} {{{d_list}}},"
      "{a_operand}, {numbers[-2]}, accumulate, {flags}; }}"
      : {", ".join(sums)}
      : {", ".join(a)}, "l"(b), "r"(int(accumulate)));
}}
"""
