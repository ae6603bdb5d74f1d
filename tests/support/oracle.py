"""What a call should give. The reference backend judges the kernels; FP64 maths judges it."""

from dataclasses import fields, is_dataclass, replace

import torch

import flashinfer_moe as fm
from flashinfer_moe.core import Call, Choices, Logits, Tokens
from flashinfer_moe.runtime.reference import agreement
from tests.support import maths
from tests.support.compare import assert_agrees

_CPU_WORK = 1 << 25  # slots * H * I: a tenth of a second


def expect(call):
    """Small calls are worked out on the CPU, where test processes do not wait for one another."""
    experts, call = call.experts, replace(call, out=None, workspace=None)
    work = call.tokens.count * call.choice.slots * experts.hidden_size * experts.intermediate_size
    return agreement.expect(_on_cpu(call) if work <= _CPU_WORK else call)


def _on_cpu(value):
    if not is_dataclass(value):
        return value.cpu() if torch.is_tensor(value) else value
    names = [field.name for field in fields(value) if field.init]
    return replace(value, **{name: _on_cpu(getattr(value, name)) for name in names})


def expected_routed_moe(x, weights, ids, experts, scales_on_input=False, invariant=False):
    choice = Choices(weights.contiguous(), ids.contiguous())
    return _expected(x, choice, weights, ids, experts, scales_on_input, invariant)


def expected_moe(x, logits, experts, routing, scales_on_input=False, invariant=False):
    weights, ids, certain = maths.route(logits, routing)
    assert certain.all(), "these logits nearly tie, so the test needs other inputs"
    weights = weights.to(routing.weight_dtype)
    return _expected(x, Logits(logits, routing), weights, ids, experts, scales_on_input, invariant)


def _expected(x, choice, weights, ids, experts, scales_on_input, invariant):
    options = {"scales_on_input": scales_on_input, "batch_invariant": invariant}
    call = Call(Tokens(x), experts, choice, x.dtype, **options)
    expected, dtype = expect(call), call.input_dtype
    if x.is_cpu:
        assert_agrees(maths.routed_moe(x, weights, ids, experts, scales_on_input, dtype), expected)
    return expected


def check_moe(x, logits, experts, routing, *, scales_on_input=False, **options):
    """Runs `fm.moe`, checks every token, and returns the result."""
    invariant = options.get("batch_invariant", False)
    expected = expected_moe(x, logits, experts, routing, scales_on_input, invariant)
    result = fm.moe(x, logits, experts, routing, scales_on_input=scales_on_input, **options)
    return _checked(result, expected, x)


def check_routed_moe(x, weights, ids, experts, *, scales_on_input=False, **options):
    """Runs `fm.routed_moe`, checks every token, and returns the result."""
    invariant = options.get("batch_invariant", False)
    expected = expected_routed_moe(x, weights, ids, experts, scales_on_input, invariant)
    result = fm.routed_moe(x, weights, ids, experts, scales_on_input=scales_on_input, **options)
    return _checked(result, expected, x)


def _checked(result, expected, x):
    assert (result.dtype, result.device) == (x.dtype, x.device)
    assert_agrees(result, expected)
    return result
