"""Calls as flat lists, which is all that a `torch.library` op can take.

`form` names the classes and leaves of the call in prefix order, such as
"Logits tensor Routing int softmax True None ...". The leaves that vary lie in the lists.
A number that cannot vary may be spelt out instead, as in "int=8".
"""

from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from flashinfer_moe.core import checks

# What is written lies in no list, where TorchScript would miss the write and drop the call.
_WRITTEN = ", ".join(f"Tensor({name}!)? {name}=None" for name in "abcde")
_SCHEMA = f"Tensor[] inputs, int[] integers, float[] floats, str form, {_WRITTEN}"
_LIBRARY = torch.library.Library("flashinfer_moe", "FRAGMENT")
_CONSTANTS = {str(value): value for value in (None, True, False, *checks.FLOATS)}
# By name: the class, its fields, and those of them that hold a tensor which the call writes.
_CLASSES: dict[str, tuple[Any, tuple[str, ...], tuple[str, ...]]] = {}
_NUMBERS = {"int": int, "float": float}
BUILDERS: dict[str, Callable[..., Any]] = {}  # each makes a call of all the words that follow it


class Frozen:
    """Only its tensors can change, so it is described once, as it is made."""

    _spelt: ClassVar[tuple[str, list[Tensor]] | None] = None

    def _freeze(self) -> None:
        if not torch.compiler.is_compiling():
            vars(self)["_spelt"] = spell(self)


def register(*classes: Any, written: tuple[str, ...] = ()) -> None:
    """Lets these dataclasses or named tuples be part of a call."""
    for cls in classes:
        fields = tuple(cls.__dataclass_fields__) if is_dataclass(cls) else cls._fields
        _CLASSES[cls.__name__] = cls, fields, written


def flatten(value: object) -> tuple[Any, ...]:
    """The arguments of an op."""
    leaves: dict[str, list[Any]] = {"tensor": [], "written": [], "int": [], "float": []}
    form = " ".join(_describe(value, False, leaves))
    return leaves["tensor"], leaves["int"], leaves["float"], form, *leaves["written"]


def spell(value: object) -> tuple[str, list[Tensor]]:
    """Its form with the numbers spelt out, and its tensors."""
    inputs, integers, floats, form, *written = flatten(value)
    numbers = {"int": iter(integers), "float": iter(floats)}
    words = (f"{w}={next(numbers[w])}" if w in numbers else w for w in form.split())
    return " ".join(words), inputs + written


def unflatten(inputs: Any, integers: Any, floats: Any, form: str, *written: Tensor) -> Any:
    """The constructors run again, and so do their checks."""
    leaves = {"tensor": inputs, "int": integers or (), "float": floats or (), "written": written}
    words = iter(form.split())
    return _build(next(words), words, {word: iter(values) for word, values in leaves.items()})


def named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Every tensor in `value`, however deep, under its dotted path from `name`."""
    if isinstance(value, Tensor):
        yield name, value
    elif is_dataclass(value) or hasattr(value, "_fields"):
        for field in getattr(value, "_fields", None) or getattr(value, "__dataclass_fields__", ()):
            yield from named_tensors(f"{name}.{field}", getattr(value, field))


def define_op(
    name: str,
    returns: str,
    real: Callable[..., Any],
    fake: Callable[[Any], Any] | None = None,
    schema: str = _SCHEMA,
) -> None:
    """`real` takes what `flatten` gives, and `fake`, if there are results, what was flattened."""
    _LIBRARY.define(f"{name}({schema}) -> {returns}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    register_fake = torch.library.register_fake(f"flashinfer_moe::{name}", lib=_LIBRARY)
    register_fake(lambda *flat: fake and fake(unflatten(*flat)))


def _describe(value: Any, written: bool, leaves: dict[str, list[Any]]) -> list[str]:
    if value is None or isinstance(value, bool):
        return [str(value)]
    if isinstance(value, checks.StringEnum):
        return [value.value]
    if isinstance(value, Tensor):
        word = "written" if written else "tensor"
    elif isinstance(value, (int, torch.SymInt)):
        word = "int"
    elif isinstance(value, float):
        word = "float"
    else:
        return _describe_object(value, leaves)
    leaves[word].append(value)
    return [word]


def _describe_object(value: Any, leaves: dict[str, list[Any]]) -> list[str]:
    for name, (cls, fields, written) in _CLASSES.items():
        if isinstance(value, cls):
            words = [name]
            for field in fields:
                words += _describe(getattr(value, field), field in written, leaves)
            return words
    return [str(value)]  # a dtype or a string


def _build(word: str, words: Iterator[str], leaves: dict[str, Iterator[Any]]) -> Any:
    if word in leaves:
        return next(leaves[word])
    if word in _CLASSES:
        cls, fields, _ = _CLASSES[word]
        return cls(**{field: _build(next(words), words, leaves) for field in fields})
    if word in BUILDERS:
        return BUILDERS[word](*(_build(first, words, leaves) for first in words))
    kind, _, digits = word.partition("=")
    return _NUMBERS[kind](digits) if digits else _CONSTANTS.get(word, word)
