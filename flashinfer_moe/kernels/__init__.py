"""One `gen_*_module()` for each kernel family, which describes a variant as a JitSpec."""
