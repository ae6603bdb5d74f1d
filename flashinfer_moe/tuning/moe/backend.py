"""The CUDA runtime, with tuned tactics in place of its defaults."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from flashinfer_moe.core import Block, Call, Counts, ExpertSet, Format, Logits, Work, checks
from flashinfer_moe.core.routing import sent_from
from flashinfer_moe.jit import CompilerNotFoundError, MissingJITCacheError
from flashinfer_moe.kernels.source import Variant
from flashinfer_moe.runtime import cuda
from flashinfer_moe.runtime.cuda import Chooser, LayerShape, Tactics, loading
from flashinfer_moe.runtime.cuda.device import Device, device_of
from flashinfer_moe.runtime.cuda.plan import Locate
from flashinfer_moe.tuning import ranks
from flashinfer_moe.tuning.moe import search
from flashinfer_moe.tuning.moe.winners import MOST, OP, Winner, Winners, key_for
from flashinfer_moe.tuning.problem import card_name
from flashinfer_moe.tuning.tuner import AutoTuner

_OBSTACLES = (torch.OutOfMemoryError, MissingJITCacheError, CompilerNotFoundError)


def prepare(call: Work, locate: Locate) -> cuda.Prepared:
    tuner = AutoTuner.get()
    settings = tuner.settings
    if tuner.state is None or OP in settings.skipped_ops or isinstance(call, Logits):
        return cuda.prepare(call, locate)
    if tuner.may_tune(OP, call.experts.device):
        if isinstance(call, Block):
            return cuda.declined(call)  # so that its parts are tuned
        if not isinstance(call.choice, Counts):  # the batched form keeps its default tactics
            _tune_if_possible(tuner, call, settings.buckets or _default_buckets(call))
    return cuda.prepare(call, locate, _chooser(tuner, settings.round_up))


def warmup(
    experts: ExpertSet,
    slots: int,
    routed_experts: int,
    max_tokens: int,
    dtype: torch.dtype,
    shared: ExpertSet | None = None,
    quantized_tokens: Format | None = None,
    hooks: bool = False,
    dispatched: bool = False,
) -> None:
    place, device = experts.device, device_of(experts.device)
    shape = LayerShape.of(experts, slots, dtype, device.arch, routed_experts, quantized_tokens)
    shapes = shape.in_any_batch(experts)
    cuda.check_runs(*shapes)
    if dispatched:
        max_tokens = sent_from(max_tokens, slots, shape.experts / shape.all_experts)
    beside = LayerShape.of(shared, 1, dtype, device.arch) if shared else None
    variants = [v for own in shapes for v in cuda.variants_for_layer(own, max_tokens)]
    if hooks:
        variants += [v for own in shapes for v in cuda.variants_for_layer(own, max_tokens, hooks)]
    for card, batch in _winners(AutoTuner.get()).batches(max_tokens):
        if card == card_name(place) and batch.shape in shapes:
            variants += cuda.make_plan(batch).variants
    try:
        loading.load(variants + cuda.variants_for_block(shape, beside), device)
    except (MissingJITCacheError, CompilerNotFoundError):  # a block can also run in parts
        loading.load(variants, device)


def warmup_batches(experts: ExpertSet, dtype: torch.dtype, quantized_tokens: Format | None) -> None:
    device = device_of(experts.device)
    shape = LayerShape.of(experts, 1, dtype, device.arch, None, quantized_tokens)
    shapes = shape.in_any_batch(experts)
    cuda.check_runs(*shapes)
    loading.load([v for own in shapes for v in cuda.variants_for_batches(own)], device)


def tune(
    call: Call, buckets: Sequence[int], progress: Callable[[], None] = lambda: None
) -> dict[int, Winner]:
    """The winner of each bucket. Those that have none yet are timed, on stand-ins for `call`."""
    tuner, place = AutoTuner.get(), call.experts.device
    card = card_name(place)
    # A capture updates the generator's state in place, and that may have been made in this mode.
    with tuner.lock, torch.inference_mode():
        loading.load(variants_to_tune(call, buckets), device_of(place))
        winners = _current_winners(call, buckets)
        for bucket in buckets:
            if ranks.anyone(f"{OP} at {bucket}", bucket not in winners):
                winners[bucket] = search.Search(tuner, call, max(buckets)).winner(bucket)
                shape = LayerShape.of_call(call, bucket)
                tuner.remember(key_for(card, shape, bucket), winners[bucket].as_choice())
            progress()
    return {bucket: winners[bucket] for bucket in buckets}


def variants_to_tune(call: Call, buckets: Sequence[int]) -> list[Variant]:
    """What `tune` will launch."""
    cuda.check_runs(*LayerShape.of_call(call).in_any_batch(call.experts))
    checks.check_range("the most tokens to tune for", max(buckets), 1, MOST)
    missing = sorted({*buckets} - {*_current_winners(call, buckets)})
    by_bucket = (
        search.variants_to_search(LayerShape.of_call(call, bucket), [bucket], max(buckets))
        for bucket in missing
    )
    return list(dict.fromkeys(variant for variants in by_bucket for variant in variants))


def _current_winners(call: Call, buckets: Sequence[int]) -> dict[int, Winner]:
    """Each bucket is looked up under its own shape, as its inputs may have another dtype."""
    card, known = card_name(call.experts.device), _winners(AutoTuner.get())
    found = {n: known.current(card, LayerShape.of_call(call, n)).get(n) for n in buckets}
    return {bucket: winner for bucket, winner in found.items() if winner is not None}


def _tune_if_possible(tuner: AutoTuner, call: Call, buckets: Sequence[int]) -> None:
    """A server that tunes as it starts must still start where it cannot tune."""
    attempt = (LayerShape.of_call(call, max(buckets)), call.experts.device, tuple(buckets))
    if attempt in tuner.attempted:
        return
    try:
        tune(call, buckets)
    except (*_OBSTACLES, ranks.PeerGaveUp) as error:
        if isinstance(error, _OBSTACLES):
            ranks.give_up()
        tuner.warn_once(f"a layer keeps its default tactics where it could not be tuned: {error}")
    tuner.attempted.add(attempt)


def _default_buckets(call: Call) -> list[int]:
    if call.tune_max_num_tokens is not None:
        checks.check_range("tune_max_num_tokens", call.tune_max_num_tokens, 1, MOST)
        return search.buckets_up_to(call.tune_max_num_tokens)
    power_of_two = 1 << (max(call.tokens.count, search.MAX_TOKENS).bit_length() - 1)
    return search.buckets_up_to(min(power_of_two, MOST))


def _winners(tuner: AutoTuner) -> Winners:
    return _winners_at(tuner, tuner.revision)


@functools.lru_cache(maxsize=1)
def _winners_at(tuner: AutoTuner, revision: int) -> Winners:
    return Winners.of(dict(tuner.profiling_cache), tuner.warn_once)


def _chooser(tuner: AutoTuner, round_up: bool) -> Chooser:
    winners = _winners(tuner)

    def choose(shape: LayerShape, tokens: int, device: Device) -> Tactics | None:
        card, cards = card_name(torch.device("cuda", device.number)), winners.cards(shape)
        if cards and card not in cards:
            tuner.warn_once(f"skipped tactics tuned on {', '.join(cards)}; this is {card}")
        return winners.tactics(card, shape, tokens, round_up)

    return choose
