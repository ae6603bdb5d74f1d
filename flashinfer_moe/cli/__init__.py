"""The `flashinfer-moe` command."""

import sys
from collections.abc import Sequence

import typer

from flashinfer_moe.cli import bench, demo, environment, modules
from flashinfer_moe.jit import CudaError, JitError

app = typer.Typer(
    help="Fused mixture-of-experts layers: try them, time them, and manage their kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    demo.demo,
    bench.bench,
    modules.prebuild,
    modules.list_modules,
    modules.module_status,
    modules.clear_cache,
    environment.show_config,
    environment.collect_env,
):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command. Faults that the user can mend get a message instead of a traceback."""
    try:
        app(arguments, prog_name="flashinfer-moe")
    except (ValueError, OSError, JitError, CudaError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
