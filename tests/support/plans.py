"""Looks into plans and calls."""

from contextlib import contextmanager
from unittest import mock

from flashinfer_moe.dispatch import paths
from flashinfer_moe.dispatch.cache import BoundedCache
from flashinfer_moe.runtime.cuda import Batch, make_plan, prepared


def specs_of(shape, tokens, tactics=None, **options):
    """What a batch launches, by the words of each variant's name before the architecture."""
    plan = make_plan(Batch(shape, tokens, tactics=tactics, **options))
    return {variant.spec.name.split("_sm")[0]: variant.spec for variant in plan.variants}


def names_of(variants):
    return {variant.spec.name for variant in variants}


@contextmanager
def native_calls():
    """Collects the calls that reach a runtime, the first of each signature at least."""
    calls, admit = [], paths._admit
    with (
        mock.patch.object(paths, "PREPARED", BoundedCache(1 << 20)),
        mock.patch.object(paths, "_admit", lambda *a: calls.append(a[0]) or admit(*a)),
    ):
        yield calls


@contextmanager
def native_plans():
    """Collects the plans of the calls that are prepared for a GPU."""
    plans, plan = [], prepared._plan
    with mock.patch.object(prepared, "_plan", lambda *a: plans.append(plan(*a)) or plans[-1]):
        yield plans
