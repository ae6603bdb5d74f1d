"""Packs a kernel's argument. The layout is read from the C++ struct, so the two cannot differ."""

import functools
import operator
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from flashinfer_moe.kernels.source import CSRC

_FIELD = re.compile(r"(?:const )?(\w+)(\*?) ([\w, ]+?)(?:\[(\d+)\])?")
_COMMENT = re.compile(r"//.*")


class _Type(NamedTuple):
    code: str  # of the struct module
    size: int
    alignment: int


def _scalar(code: str) -> _Type:
    return _Type(code, struct.calcsize(code), struct.calcsize(code))


def _opaque(size: int, alignment: int) -> _Type:
    return _Type(f"{size}s", size, alignment)


_POINTER, _ENUM = _scalar("Q"), _scalar("i")
_KNOWN_TYPES = {
    "int": _scalar("i"),
    "u32": _scalar("I"),
    "i64": _scalar("q"),
    "float": _scalar("f"),
    "Dtype": _ENUM,
    "TensorMap": _opaque(128, 64),
}


class Params:
    """A struct of a file under csrc/. Pointers are given as addresses, nested structs as bytes."""

    def __init__(self, source: str, name: str) -> None:
        self._source, self._name = source, name

    def pack(self, **values: float | bytes) -> bytes:
        """Every field must be given."""
        layout, in_order, _ = self._packer
        return layout.pack(*in_order(values))

    def pack_some(self, **values: float | bytes) -> bytes:
        """The other fields are zero."""
        layout, _, zeros = self._packer
        return layout.pack(*(zeros | values).values())

    @functools.cached_property
    def zeros(self) -> bytes:
        return self.pack_some()

    @functools.cached_property
    def _packer(self) -> tuple[struct.Struct, Callable[[Any], Any], dict[str, float | bytes]]:
        text = _COMMENT.sub("", (CSRC / self._source).read_text(encoding="utf-8"))
        fields = _fields(text, self._name)
        layout = struct.Struct(_lay_out(fields).code)
        zeros: dict[str, float | bytes] = {
            name: b"" if kind.code.endswith("s") else 0 for name, kind in fields.items()
        }
        return layout, operator.itemgetter(*fields), zeros


def _fields(text: str, name: str) -> dict[str, _Type]:
    body = text.partition(f"struct {name} {{")[2].partition("}")[0]
    fields = {}
    for declaration in body.split(";")[:-1]:
        match = _FIELD.fullmatch(declaration.strip())
        if not match:
            raise ValueError(f"cannot lay out {declaration.strip()!r} of struct {name}")
        type_name, pointer, names, count = match.groups()
        kind = _POINTER if pointer else _type(text, type_name)
        if count:
            kind = _opaque(kind.size * int(count), kind.alignment)
        fields |= dict.fromkeys(names.split(", "), kind)
    if not fields:
        raise ValueError(f"no struct {name} with fields was found")
    return fields


def _type(text: str, name: str) -> _Type:
    if name in _KNOWN_TYPES:
        return _KNOWN_TYPES[name]
    if f"enum class {name} : int" in text:
        return _ENUM
    nested = _lay_out(_fields(text, name))
    return _opaque(nested.size, nested.alignment)


def _lay_out(fields: Mapping[str, _Type]) -> _Type:
    code, size = "=", 0
    for field in fields.values():
        padding = -size % field.alignment
        code += f"{padding}x{field.code}"
        size += padding + field.size
    alignment = max(field.alignment for field in fields.values())
    padding = -size % alignment
    return _Type(f"{code}{padding}x", size + padding, alignment)
