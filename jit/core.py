"""FlashInfer's import path `jit.core`."""

from .cache import clear_cache_dir
from .errors import MissingJITCacheError
from .registry import JitSpecRegistry, JitSpecStatus, jit_spec_registry
from .spec import JitSpec, build_jit_specs, gen_jit_spec

__all__ = [
    "JitSpec",
    "JitSpecRegistry",
    "JitSpecStatus",
    "MissingJITCacheError",
    "build_jit_specs",
    "clear_cache_dir",
    "gen_jit_spec",
    "jit_spec_registry",
]
