"""What a call should give. The reference backend judges the kernels; FP64 maths judges it."""

import flashinfer_moe as fm
from flashinfer_moe.backends import reference
from flashinfer_moe.model import Call, Choices, Tokens
from tests.support import maths
from tests.support.compare import assert_close_per_token


def tolerance(format):
    """Per token. With FP8 activations, a last-bit difference can flip a far coarser rounding."""
    return 0.02 if format in ("fp8_tensor", "fp8_channel", "fp8_block") else 0.01


def expected_routed_moe(x, weights, ids, experts, scales_on_input=False):
    if not x.is_cuda:
        return maths.routed_moe(x, weights, ids, experts, scales_on_input)
    choice = Choices(weights.contiguous(), ids.contiguous())
    return reference.run(Call(Tokens(x), experts, choice, x.dtype, scales_on_input=scales_on_input))


def expected_moe(x, logits, experts, routing, scales_on_input=False):
    weights, ids, certain = maths.route(logits, routing)
    assert certain.all(), "these logits nearly tie, so the test needs other inputs"
    weights = weights.to(x.device, routing.weight_dtype)
    return expected_routed_moe(x, weights, ids.to(x.device), experts, scales_on_input)


def check_moe(x, logits, experts, routing, *, scales_on_input=False, **options):
    """Runs `fm.moe`, checks every token, and returns the result."""
    expected = expected_moe(x, logits, experts, routing, scales_on_input)
    result = fm.moe(x, logits, experts, routing, scales_on_input=scales_on_input, **options)
    return _checked(result, expected, x, experts)


def check_routed_moe(x, weights, ids, experts, *, scales_on_input=False, **options):
    """Runs `fm.routed_moe`, checks every token, and returns the result."""
    expected = expected_routed_moe(x, weights, ids, experts, scales_on_input)
    result = fm.routed_moe(x, weights, ids, experts, scales_on_input=scales_on_input, **options)
    return _checked(result, expected, x, experts)


def _checked(result, expected, x, experts):
    assert (result.dtype, result.device) == (x.dtype, x.device)
    assert_close_per_token(result, expected, tolerance(experts.format))
    return result
