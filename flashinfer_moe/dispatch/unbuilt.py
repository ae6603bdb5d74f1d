"""Has `torch.compile` record a native call's arguments, and leaves building it to the op.

Dynamo guards every name that the traced code touches, and checks them all on each call. Those
of a call's constructors take longer than the call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flashinfer_moe.core import flat
from flashinfer_moe.dispatch.paths import Request, dispatch, run_flat

Build = Callable[..., Request[Any]]


def recordable(build: Build) -> Build:
    flat.BUILDERS[build.__name__] = lambda *arguments: build(*arguments).call
    return build


def dispatch_layer(build: Build, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    """`inputs` start with the tokens and are only read. `options` are `Call`'s, from `out` on."""
    if torch.compiler.is_dynamo_compiling():
        out = _record(build.__name__, inputs, *options)
        if out is not None:
            return out
    return dispatch(build, *inputs, *options)


def _record(form: str, inputs: tuple[Any, ...], out: Any, workspace: Any, *flags: Any) -> Any:
    """None for anything unusual, and where gradients may have to be refused."""
    if torch.is_grad_enabled() or flags[0] is not True:
        return None
    if not isinstance(inputs[0], Tensor):
        return None
    tensors: list[Tensor] = []
    for value in inputs:
        if isinstance(value, Tensor):
            form, tensors = form + " tensor", [*tensors, value]
        elif value is None:
            form += " None"
        elif spelt := getattr(value, "_spelt", None):
            form, tensors = f"{form} {spelt[0]}", tensors + spelt[1]
        else:
            return None
    if out is None:
        out = inputs[0].new_empty(inputs[0].shape)
    written = [out] if workspace is None else [out, workspace]
    form += " written None" if workspace is None else " written written"
    for flag in flags:
        if flag is not True and flag is not False:
            return None
        form += " True" if flag else " False"
    torch.ops.flashinfer_moe.moe_unbuilt(tensors, form, *written)
    return out


def _run_recorded(inputs: list[Tensor], form: str, *written: Tensor) -> None:
    run_flat(inputs, None, None, form, *written)


# Its numbers are all spelt out in `form`. Each argument of an op costs host time, given or not.
_SCHEMA = "Tensor[] inputs, str form, Tensor(a!) out, Tensor(b!)? workspace=None"
flat.define_op("moe_unbuilt", "()", _run_recorded, schema=_SCHEMA)
