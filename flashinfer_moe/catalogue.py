"""Which kernel variants a model, or an architecture as a whole, needs. No GPU is involved."""

import contextlib
import itertools
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from flashinfer_moe.checkpoints import ModelDescription, describe_model
from flashinfer_moe.core import ActivationKind, Format, GateOrder, Layout, checks
from flashinfer_moe.core.formats import InputDtype
from flashinfer_moe.core.groups import WHOLE_ROW, Groups
from flashinfer_moe.core.layouts import repacked
from flashinfer_moe.core.shard import Shard, shard_sizes
from flashinfer_moe.jit import JitSpec, parse_arch, target_archs
from flashinfer_moe.kernels.comm import allreduce_variants
from flashinfer_moe.kernels.fp4 import gen_check_module
from flashinfer_moe.kernels.hardware import HOPPER, hardware, short_name
from flashinfer_moe.kernels.quantize import quantizer_variants
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime.cuda import (
    Batch,
    LayerShape,
    arch_refusal,
    make_plan,
    refusal,
    tiles,
    variants_for_all_sizes,
    variants_for_batches,
    variants_for_block,
    variants_for_layer,
    variants_with_hooks,
)
from flashinfer_moe.tuning import file
from flashinfer_moe.tuning.moe.winners import Winners
from flashinfer_moe.tuning.tuner import TuningWarning

FALLBACK_ARCH = HOPPER
KERNEL_FORMATS = tuple(format for format in Format if format.spec.element.bits <= 16)

# Clamps and biases are run-time values, so SwiGLU's variants serve its clamped form too.
_COMMON_ACTIVATIONS = (ActivationKind.SWIGLU, ActivationKind.RELU2)
# Between them, these launch every variant of a format whose weights choose their groups.
_GROUPS = (
    Groups(32),
    Groups(32, zero_points=True),
    Groups(64, zero_points=True),
    Groups(128),
    Groups(128, zero_points=True),
)

# The first matrix as FlashInfer's calls take it: for trtllm_*, then for the others.
_SHUFFLED = Layout(GateOrder.UP_GATE_INTERLEAVED, shuffle=32)
_UP_FIRST = Layout(GateOrder.UP_GATE)
_SWIZZLED = [replace(layout, swizzled_scales=True) for layout in (_SHUFFLED, _UP_FIRST)]
_FLASHINFER_LAYOUTS = {
    Format.BF16: [replace(_SHUFFLED, k_blocked=True), _UP_FIRST],
    Format.FP16: [_UP_FIRST],
    Format.FP8_TENSOR: [_SHUFFLED, _UP_FIRST],
    Format.FP8_CHANNEL: [_SHUFFLED],
    Format.FP8_BLOCK: [replace(_UP_FIRST, shuffle=16, k_blocked=True), _UP_FIRST],
    Format.MXFP8: _SWIZZLED,
    Format.NVFP4: _SWIZZLED,
    Format.MXFP4: [*_SWIZZLED, _UP_FIRST, replace(_UP_FIRST, hopper_interleaved=True)],
    Format.MXINT4: [replace(_SHUFFLED, k_blocked=True, swizzled_scales=True)],
}


def select_specs(
    archs: Sequence[str] | None = None,
    only: str | Sequence[str] | None = None,
    model: str | None = None,
    format: str | None = None,
    tensor_parallel: int = 1,
    flashinfer_layouts: bool = False,
    tuning: Path | None = None,
    expert_parallel: int = 1,
    lora: bool = False,
    input_dtype: str | None = None,
) -> list[JitSpec]:
    """The variants to build for each architecture, sorted by name.

    With a `model` (a built-in name, a folder, a config file or a hub name) they are what its
    layers launch at any batch size. Without one they are the common set, whatever the sizes.
    `format` replaces the model's own, or narrows the common set. `tuning` adds a file's tactics.
    `lora` adds the variants that take an addend or give their activations.
    `only` is one or more globs of those names; without a model, a variant's whole name also does,
    unless it has a shared expert.
    `input_dtype` adds the variants of experts with that option, where they can have it.
    """
    for name, ranks in (("tensor_parallel", tensor_parallel), ("expert_parallel", expert_parallel)):
        if ranks < 1 or (ranks > 1 and model is None):
            raise ValueError(f"{name} must be 1, or more with a model; got {ranks}")
    chosen = None if format is None else kernel_format(format)
    description = None if model is None else describe_model(model)
    inputs = (
        None if input_dtype is None else checks.as_member("input_dtype", input_dtype, InputDtype)
    )
    if description and description.quantization:
        inputs = inputs or description.quantization.input_dtype
    tuned = _tuned_batches(tuning) if tuning else []

    variants: list[Variant] = []
    # A card looks for its own kernels, never for those of its family (12.0f).
    named = [parse_arch(arch) for arch in archs] if archs else _default_archs()
    targets = [arch.replace("f", "a") for arch in named]
    for arch in targets:
        if description is None:
            shapes = list(_common_shapes(arch, chosen))
        else:
            shapes = list(
                _model_shapes(arch, description, chosen, tensor_parallel, expert_parallel)
            )
        shapes = list(_as_stored(shapes, flashinfer_layouts))
        shapes += [s for own in shapes for s in _with_other_inputs(own) if s.input_dtype is inputs]
        shared = [shape for shape in shapes if shape.all_experts == 1]
        for shape in shapes:
            variants += variants_for_layer(shape) if model else variants_for_all_sizes(shape)
            if lora and not shape.w4a4:
                variants += (
                    variants_for_layer(shape, hooks=True) if model else variants_with_hooks(shape)
                )
            variants += _batched_variants(shape, expert_parallel > 1)
            if model and shape not in shared:
                beside = (None, *(own for own in shared if own.hidden == shape.hidden))
                variants += [v for own in beside for v in variants_for_block(shape, own)]
            variants += [gen_check_module(arch)] if shape.w4a4 else []
        if model is None or flashinfer_layouts:
            variants += quantizer_variants(arch) + allreduce_variants(arch)
        variants += [v for b in tuned if b.shape.arch == arch for v in make_plan(b).variants]

    by_name = {variant.spec.name: variant.spec for variant in variants}
    kept: dict[str, JitSpec] = {}
    for glob in [only] if isinstance(only, str) else only or ["*"]:
        matches = [spec for name, spec in by_name.items() if fnmatchcase(name, glob)]
        if not matches and model is None:
            found = (
                v.spec for a in targets for v in _variants_like(glob, a) if v.spec.name == glob
            )
            matches = list(itertools.islice(found, 1))
        if not matches:
            raise ValueError(f"only={glob!r} matches no variant; names look like {max(by_name)}")
        kept |= {spec.name: spec for spec in matches}
    return [kept[name] for name in sorted(kept)]


def kernel_format(name: str) -> Format:
    """The format of that name, if the kernels have it."""
    if name not in KERNEL_FORMATS:
        raise ValueError(f"format must be one of {', '.join(KERNEL_FORMATS)}; got {name!r}")
    return Format(name)


def _as_stored(shapes: Sequence[LayerShape], flashinfer_layouts: bool) -> Iterator[LayerShape]:
    """With scales as a checkpoint stores them, as `repack` leaves them, and as FlashInfer would."""
    for shape in shapes:
        if reason := refusal(shape):
            raise ValueError(f"cannot build for {shape.arch}: {reason}")
        yield shape
        if shape.format.group_size:
            yield _in_layout(shape, repacked(shape.format))
        if flashinfer_layouts:
            # Sizes that do not fit one of FlashInfer's layouts never arrive in it.
            yield from itertools.filterfalse(refusal, _flashinfer_shapes(shape))


def _batched_variants(shape: LayerShape, all_to_all: bool) -> Iterator[Variant]:
    """Those of `batched_moe` and of `grouped_gemm_nt_masked`, where a layer may meet them."""
    if all_to_all and not (shape.folded or shape.w4a4):
        may_be_quantized = shape.format.tiled and not shape.input_dtype
        for tokens in [None, shape.format] if may_be_quantized else [None]:
            yield from variants_for_batches(replace(shape, quantized_tokens=tokens))
    if shape.quantized_tokens is shape.format and shape.format.group_size:
        for kind in (ActivationKind.IDENTITY, ActivationKind.SWIGLU):
            alone = _in_layout(replace(shape, activation=kind), _SWIZZLED[-1])
            yield from variants_for_batches(alone, up_only=True)


def _default_archs() -> list[str]:
    """The environment may list architectures for other libraries, and a machine may mix GPUs."""
    reasons = {arch: arch_refusal(arch) for arch in target_archs() or [FALLBACK_ARCH]}
    if all(reasons.values()):
        return list(reasons)  # to be refused like those that were asked for
    for arch, reason in reasons.items():
        if reason:
            warnings.warn(f"skipped {arch}: {reason}", stacklevel=3)
    return [arch for arch, reason in reasons.items() if not reason]


def _tuned_batches(path: Path) -> list[Batch]:
    """For every card in the file."""
    winners = Winners.of(file.read(path), lambda text: warnings.warn(text, TuningWarning, 2))
    return [batch for _, batch in winners.batches()]


def _variants_like(name: str, arch: str) -> Iterator[Variant]:
    """Variants beyond the common set, but only those that the words of a name leave possible."""
    if not name.startswith(("up_", "down_", "gemv_")):
        if hardware(arch).fp4_mma:
            yield gen_check_module(arch)
        for shape in _in_all_dtypes(_common_shapes(arch, None, [ActivationKind.SWIGLU])):
            yield from variants_for_all_sizes(shape)
        return
    activations = [kind for kind in ActivationKind if f"_{kind}_" in name]
    formats = [format for format in KERNEL_FORMATS if f"{short_name(arch)}_{format}_" in name]
    shapes = [
        s for f in formats for s in _common_shapes(arch, f, activations or [ActivationKind.SWIGLU])
    ]
    if name.startswith("gemv_"):
        shuffle, blocked = 16 * ("_shuffled" in name), "_blocked" in name
        for shape in _in_all_dtypes(shapes):
            layout = replace(repacked(shape.format), shuffle=shuffle, k_blocked=blocked)
            yield from variants_for_all_sizes(_in_layout(shape, layout))
        return
    for shape in _in_all_dtypes(shapes):
        if shape.quantized_tokens:  # they change no GEMM
            continue
        pairs = tiles.all_tactics(shape, defaults_only=False, batched="_batched" in name)
        tactics = {t for pair in pairs for t in pair if t.tile.name in name}  # a name ends in it
        for tactic, layout in itertools.product(tactics, _all_layouts(shape.format)):
            if not refusal(laid_out := _in_layout(shape, layout)):
                batch = Batch(laid_out, 1, tactics=(tactic, tactic), hooks="_hooks" in name)
                yield from make_plan(batch._replace(batched=tactic.tile.batched)).variants


def _common_shapes(
    arch: str, format: Format | None, activations: Sequence[ActivationKind] = _COMMON_ACTIVATIONS
) -> Iterator[LayerShape]:
    for weights in [format] if format else KERNEL_FORMATS:
        for activation in activations:
            # The sizes only have to suit every format and layout.
            yield from _in_format(
                LayerShape(2048, 1024, 128, 8, weights, activation, arch), weights
            )


def _model_shapes(
    arch: str, model: ModelDescription, format: Format | None, tensor_ranks: int, expert_ranks: int
) -> Iterator[LayerShape]:
    quantization = model.quantization
    routed = LayerShape(
        model.expert_hidden,
        model.intermediate,
        model.experts,
        model.routing.slots,
        model.format,
        model.activation.kind,
        arch,
        static_scales=bool(quantization and quantization.static_scales),
        dtype=model.dtype,
        up_groups=quantization.groups if quantization else None,
        down_groups=quantization.groups if quantization else None,
    )
    for shape in _in_format(routed, format) if format else [routed]:
        for part in _by_expert(shape, expert_ranks):
            yield from _by_intermediate(part, tensor_ranks)
    if size := model.shared_intermediate:
        shared = replace(routed, hidden=model.hidden, intermediate=size, experts=1, slots=1)
        if quantization and quantization.spares_shared_expert:
            [shared] = _in_format(shared, model.dtype)
        # Under a new format, the shared expert may be converted too or left as it is.
        formats = [format] if format else []
        if quantization and quantization.packing:  # AWQ and GPTQ need not say that they spared it
            formats.append(model.dtype)
        for shape in [shared, *(s for other in formats for s in _in_format(shared, other))]:
            yield from _by_intermediate(shape, tensor_ranks)
            # Ranks that deal out the routed experts may split this one too, if it is large enough.
            if expert_ranks > 1:
                with contextlib.suppress(ValueError):
                    yield from _by_intermediate(shape, tensor_ranks * expert_ranks)


def _by_expert(shape: LayerShape, ranks: int) -> Iterator[LayerShape]:
    """Tiles suit the load, which a rank judges by its own experts unless it is told of all."""
    for count in {len(Shard(rank, ranks).experts(shape.experts)) for rank in range(ranks)}:
        yield replace(shape, experts=count)
        if ranks > 1:
            yield replace(shape, experts=count, routed_experts=shape.experts)


def _by_intermediate(shape: LayerShape, ranks: int) -> list[LayerShape]:
    sizes = shard_sizes(shape.intermediate, shape.format, ranks)
    shapes = [replace(shape, intermediate=size) for size in sizes]
    if (groups := shape.up_groups) is None:
        return shapes
    # A shard may then start in the middle of a step, and so of any group but a whole row.
    refined = ranks > 1 and groups.size != WHOLE_ROW and any(size % 64 for size in sizes)
    return [
        replace(s, up_groups=groups.fitted(s.hidden), down_groups=down.fitted(s.intermediate))
        for s in shapes
        for down in ([groups, groups._replace(size=32)] if refined else [groups])
    ]


def _flashinfer_shapes(shape: LayerShape) -> Iterator[LayerShape]:
    """Those calls fold their scales together, and may bring tokens that are already quantised."""
    for layout in _FLASHINFER_LAYOUTS.get(shape.format, ()):
        for tokens in _token_formats(shape.format):
            yield replace(_in_layout(shape, layout), quantized_tokens=tokens, folded=True)
    yield from _with_fp4_activations(shape)
    if shape.format is Format.MXFP4:  # use_wfp4afp8_humming
        yield from _with_other_inputs(_in_layout(shape, _SWIZZLED[-1]))


def _with_fp4_activations(shape: LayerShape) -> Iterator[LayerShape]:
    """As B12x's calls have it, if they can."""
    if hardware(shape.arch).fp4_mma and shape.format.has_fp4_mma:
        yield replace(_in_layout(shape, _SWIZZLED[-1]), dtype=Format.BF16, w4a4=True)


def _with_other_inputs(shape: LayerShape) -> Iterator[LayerShape]:
    """No call with folded scales has that option."""
    dtype = shape.format.other_input_dtype
    other = replace(shape, input_dtype=dtype, static_scales=False)
    if dtype and not (shape.folded or shape.w4a4 or refusal(other)):
        yield other


def _token_formats(weights: Format) -> list[Format | None]:
    """None stands for tokens that are not quantised."""
    return [None, *(name for name in weights.token_formats if name.quantized)]


def _in_all_dtypes(shapes: Iterable[LayerShape]) -> Iterator[LayerShape]:
    for shape in shapes:
        dtypes = (Format.BF16, Format.FP16) if shape.format.quantized else (shape.format,)
        for dtype, tokens in itertools.product(dtypes, _token_formats(shape.format)):
            yield replace(shape, dtype=dtype, quantized_tokens=tokens)
        for dtype in dtypes:
            yield from _with_other_inputs(replace(shape, dtype=dtype))
        yield from _with_fp4_activations(shape)


def _all_layouts(format: Format) -> Iterator[Layout]:
    """Those that differ in their code, which blocks of columns do not."""
    for order, shuffle in itertools.product(GateOrder, (0, 16, 32)):
        yield Layout(order, shuffle)
        if format.group_size:
            yield Layout(order, shuffle, swizzled_scales=True)
        if format is Format.MXFP4:
            yield Layout(order, shuffle, hopper_interleaved=True)


def _in_format(shape: LayerShape, format: Format) -> list[LayerShape]:
    """The shape with weights of this format, in each kind of groups, or scaling of activations."""
    dtype = shape.dtype if format.quantized else format
    scalings = (False, True) if format.takes_static_scales else (False,)
    shape = replace(shape, format=format, dtype=dtype)
    return [
        replace(shape, static_scales=static, up_groups=groups, down_groups=groups)
        for static in scalings
        for groups in (_GROUPS if format.spec.groups else [None])
    ]


def _in_layout(shape: LayerShape, layout: Layout) -> LayerShape:
    ungated = replace(layout, gate_order=GateOrder.GATE_UP)
    up_layout = layout if shape.activation.gated else ungated
    return replace(shape, up_layout=up_layout, down_layout=ungated)
