"""What is remembered of a MoE layer, and the checks that it passes before a call uses it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import typing
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from flashinfer_moe import kernels
from flashinfer_moe.core import MAX_EXPERTS, MAX_SLOTS
from flashinfer_moe.kernels.hardware import is_arch
from flashinfer_moe.kernels.source import CSRC
from flashinfer_moe.runtime.cuda import Batch, LayerShape, Tactics, refusal, tiles
from flashinfer_moe.runtime.cuda.strategies import grouped, strategy_for
from flashinfer_moe.tuning.file import Choice, Key, spell

OP = "moe"
MOST = 1 << 22  # of any size in a file


class Winner(NamedTuple):
    """The outcome for one bucket. No tactics means that the default stays."""

    tactics: Tactics | None = None
    tokens: range = range(0)  # the counts around the bucket at which they are no slower
    speedup: float = 1.0
    stale: bool = False  # tuned for other kernel sources, so tuning replaces it

    def as_choice(self) -> Choice:
        if self.tactics is None:
            return {}
        up, down = self.tactics
        tokens = [self.tokens[0], self.tokens[-1]]
        return {"up": up, "down": down, "tokens": tokens, "speedup": self.speedup}


@dataclass(frozen=True)
class Winners:
    """The entries that apply, for each card and layer by bucket."""

    layers: dict[tuple[str, LayerShape], dict[int, Winner]]

    @classmethod
    def of(cls, entries: Mapping[Key, Choice], warn: Callable[[str], None]) -> Winners:
        layers: dict[tuple[str, LayerShape], dict[int, Winner]] = {}
        reasons = set()
        # Those of the current sources come last, and so prevail.
        for key in sorted(entries, key=lambda key: key.source == kernel_source()):
            if key.op != OP:
                if key.source:  # only our own layers have one
                    reasons.add(f"the op {key.op!r}, where {OP!r} was expected")
                continue
            try:
                shape, bucket, winner = _decode(key, entries[key])
                stale = key.source != kernel_source()
                layers.setdefault((key.card, shape), {})[bucket] = winner._replace(stale=stale)
            except ValueError as error:
                if (
                    key.source == kernel_source()
                    or key._replace(source=kernel_source()) not in entries
                ):
                    reasons.add(str(error))
        if reasons:
            why = "; ".join(sorted(reasons))
            warn(f"skipped entries of a tuning file ({why}); tune again to replace them")
        return cls(layers)

    def buckets(self, card: str, shape: LayerShape) -> dict[int, Winner]:
        return self.layers.get((card, _normal(shape)), {})

    def current(self, card: str, shape: LayerShape) -> dict[int, Winner]:
        return {n: winner for n, winner in self.buckets(card, shape).items() if not winner.stale}

    def cards(self, shape: LayerShape) -> list[str]:
        return sorted(card for card, layer in self.layers if layer == _normal(shape))

    def tactics(self, card: str, shape: LayerShape, tokens: int, round_up: bool) -> Tactics | None:
        """Those of the bucket below or else above, if they were found to hold for this count."""
        buckets = self.buckets(card, shape)
        below = max((bucket for bucket in buckets if bucket <= tokens), default=None)
        above = min((bucket for bucket in buckets if bucket >= tokens), default=None)
        for bucket in (above, below) if round_up else (below, above):
            if bucket is not None and tokens in buckets[bucket].tokens:
                # A stale winner beat other tiles, but perhaps never another strategy.
                outdated = buckets[bucket].stale and not tiles_by_default(shape, tokens)
                return None if outdated else buckets[bucket].tactics
        return None

    def batches(self, max_tokens: int = MOST) -> Iterator[tuple[str, Batch]]:
        """A card and a batch, for each winner that batches of up to `max_tokens` can get."""
        for (card, shape), buckets in self.layers.items():
            for tactics, tokens, *_ in buckets.values():
                if tactics and tokens[0] <= max_tokens:
                    yield card, Batch(shape, tokens[0], tactics=tactics)


def key_for(card: str, shape: LayerShape, bucket: int) -> Key:
    return Key(card, kernel_source(), OP, spell(_normal(shape)), (bucket,))


def neighbourhood(bucket: int) -> range:
    """The counts that a bucket's tactics may serve: those within a factor of two."""
    return range(bucket // 2 + 1, 2 * bucket)


def is_offered(shape: LayerShape, tokens: int, tactics: Tactics) -> bool:
    up, down = tiles.candidates(shape, tokens)
    return tactics[0] in up and tactics[1] in down


def tiles_by_default(shape: LayerShape, tokens: int) -> bool:
    return strategy_for(Batch(shape, tokens)) is grouped


@functools.cache
def kernel_source() -> str:
    """A digest of the device code, of what configures it, and of the defaults that were beaten."""
    modules = [path for part in (kernels, tiles) for path in Path(part.__path__[0]).glob("*.py")]
    digest = hashlib.sha256()
    for path in (*sorted(CSRC.rglob("*.cu*")), *sorted(modules)):
        digest.update(path.read_text(encoding="utf-8").encode())
    return digest.hexdigest()[:16]


def _normal(shape: LayerShape) -> LayerShape:
    """A layer is the same whether it is given logits or a choice already made."""
    return replace(shape, routed_experts=shape.all_experts)


def _decode(key: Key, choice: Choice) -> tuple[LayerShape, int, Winner]:
    """The tactics returned are our own objects, so no text of a file reaches the compiler."""
    shape = _decode_shape(key.problem)
    if len(key.bucket) != 1 or not 1 <= key.bucket[0] <= MOST:
        raise ValueError("a bucket that is no token count")
    (bucket,) = key.bucket
    if not choice:
        return shape, bucket, Winner()
    try:
        up, down = (
            ours[ours.index(_build(tiles.Tactic, choice[gemm]))]
            for gemm, ours in zip(("up", "down"), tiles.candidates(shape, bucket), strict=True)
        )
    except (ValueError, TypeError, KeyError):
        raise ValueError("a tactic that is not a candidate") from None
    match choice.get("tokens"), choice.get("speedup"):
        case [int(first), int(last)], (int(speedup) | float(speedup)) if (
            first <= bucket <= last
            and all(n in neighbourhood(bucket) for n in (first, last))
            and all(is_offered(shape, n, (up, down)) for n in (first, last))
        ):
            return shape, bucket, Winner((up, down), range(first, last + 1), speedup)
    raise ValueError("token counts or a speedup that do not fit their bucket")


@functools.lru_cache(maxsize=1024)
def _decode_shape(problem: str) -> LayerShape:
    try:
        shape: LayerShape = _build(LayerShape, json.loads(problem))
    except (ValueError, TypeError, KeyError):
        raise ValueError("a layer that this release cannot describe") from None
    if not all((shape.hidden, shape.intermediate, shape.experts, shape.slots)):
        raise ValueError("a layer with a size of zero")
    too_many = max(shape.experts, shape.all_experts) > MAX_EXPERTS or shape.slots > MAX_SLOTS
    if too_many or not is_arch(shape.arch) or refusal(shape):
        raise ValueError("a layer that this release cannot run")
    return shape


def _build(kind: Any, value: Any) -> Any:
    """The value of that type which some JSON spells: a record, word, bool, size or None."""
    if options := typing.get_args(kind):  # X | None
        return None if value is None else _build(options[0], value)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints, names = typing.get_type_hints(kind), (f.name for f in dataclasses.fields(kind))
        # A field that is newer than the file keeps its default.
        return kind(**{name: _build(hints[name], value[name]) for name in names if name in value})
    if hasattr(kind, "_fields"):
        return kind(*map(_build, typing.get_type_hints(kind).values(), value))
    if kind in (int, bool) and (type(value) is not kind or not 0 <= value <= MOST):
        raise ValueError(value)
    return kind(value)
