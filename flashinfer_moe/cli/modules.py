"""Commands that build, list and delete kernel variants."""

import time

from flashinfer_moe import jit
from flashinfer_moe.cli import options
from flashinfer_moe.cli.output import build_ahead_of_time, print_json, print_table


@options.selecting_variants
def prebuild(specs: list[jit.JitSpec], json: options.Json = False) -> None:
    """Fill the cache, so that no call waits for the compiler. Needs no GPU."""
    if not all(spec.is_compiled for spec in specs):
        jit.check_cache_writable()  # or the kernels would go to a temporary folder
    began = time.perf_counter()
    compiled = build_ahead_of_time(specs)
    seconds = time.perf_counter() - began
    if json:
        names = [spec.name for spec in specs]
        print_json({"modules": names, "compiled": compiled, "seconds": round(seconds, 1)})
    else:
        print(
            f"Compiled {compiled} of {len(specs)} variants into {jit.cache_dir()} "
            f"in {seconds:.1f} s; {len(specs) - compiled} were ready."
        )


@options.selecting_variants
def list_modules(specs: list[jit.JitSpec], json: options.Json = False) -> None:
    """Print the names of kernel variants, one a line."""
    names = [spec.name for spec in specs]
    if json:
        print_json(names)
    else:
        print("\n".join(names))


@options.selecting_variants
def module_status(specs: list[jit.JitSpec], json: options.Json = False) -> None:
    """Say of each variant whether it is prebuilt in the kernel wheel, cached, or missing."""
    statuses = [spec.status() for spec in specs]
    if json:
        print_json([{"name": s.name, "status": _word(s), "path": s.library_path} for s in statuses])
    else:
        print_table(["Variant", "Status"], ([status.name, _word(status)] for status in statuses))
        print(f"{sum(status.is_compiled for status in statuses)} of {len(statuses)} are compiled.")


def clear_cache(json: options.Json = False) -> None:
    """Delete our compiled kernels from the cache, and nothing else in its folder."""
    removed = jit.clear_cache_dir()
    if json:
        print_json({"cache_dir": jit.cache_dir(), "removed": removed})
    else:
        print(f"Removed {removed} variants from {jit.cache_dir()}.")


def _word(status: jit.JitSpecStatus) -> str:
    return "prebuilt" if status.is_aot else "cached" if status.is_compiled else "missing"
