"""Assertions on results. Errors are bounded per token: a whole-tensor norm hides a wrong row."""

import torch


def token_errors(actual, expected):
    """Each row's error relative to its norm. A row that should be zero must be exactly zero."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    difference = (actual - expected).norm(dim=-1)
    return torch.where(difference == 0, 0.0, difference / expected.norm(dim=-1))


def assert_close_per_token(actual, expected, tolerance):
    assert actual.shape == expected.shape
    errors = token_errors(actual, expected)
    wrong = (~(errors <= tolerance)).nonzero().flatten()  # NaN is wrong too
    assert len(wrong) == 0, (
        f"{len(wrong)} of {len(errors)} tokens are off by more than {tolerance:.2%}, "
        f"at worst by {errors.max():.2%} (median {errors.median():.2%}); "
        f"the first are {wrong[:12].tolist()}"
    )


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = (t.cpu().contiguous().view(torch.uint8) for t in (actual, expected))
    different = (actual != expected).nonzero()
    assert len(different) == 0, f"{len(different)} bytes differ, first at {different[0].tolist()}"
