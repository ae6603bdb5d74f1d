"""How tokens choose their experts: from logits, or by a choice already made."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from flashinfer_moe.core import checks, flat
from flashinfer_moe.core.errors import BadValue

MAX_EXPERTS = 2048
MAX_SLOTS = 32
MAX_GROUPS = 32


class Scoring(checks.StringEnum):
    """What turns a logit into a score."""

    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"
    IDENTITY = "identity"
    SQRT_SOFTPLUS = "sqrt_softplus"


@dataclass(frozen=True, eq=False, init=False)
class Routing(checks.EqualByValue, flat.Frozen):
    """A router's rule. The default takes the top k logits, then their softmax.

    Ties go to the lower index, and a key that is NaN ranks lowest.

    Args:
        top_k: experts that each token chooses.
        scoring: turns logits into scores, of which the weights are made.
        renormalize: divide the chosen scores by their sum.
        bias: [experts], added for the choice only. It never enters a weight.
        groups: up to 32 equal ranges of experts, each ranked by the sum of its best two.
        top_groups: how many of the groups a token may choose from.
        scale: multiplies the weights of the chosen experts.
        select_on: rank by "logit" or "score". The default is "score" with a bias or groups.
        shared_experts: experts after the routed ones, which every token visits with weight 1.
        weight_dtype: what the weights are rounded to.
        floor_sum: renormalise by `max(sum, 1e-20)` instead of `sum + 1e-20`.
    """

    top_k: int
    scoring: Scoring
    renormalize: bool
    bias: Tensor | None
    groups: int
    top_groups: int
    scale: float
    select_on: str
    shared_experts: int
    weight_dtype: torch.dtype
    floor_sum: bool

    def __init__(
        self,
        top_k: int,
        scoring: Scoring | str = Scoring.SOFTMAX,
        *,
        renormalize: bool = True,
        bias: Tensor | None = None,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        select_on: str | None = None,
        shared_experts: int = 0,
        weight_dtype: torch.dtype = torch.float32,
        floor_sum: bool = False,
    ) -> None:
        checks.check_range("top_k", top_k, 1, MAX_SLOTS)
        checks.check_range("shared_experts", shared_experts, 0, MAX_SLOTS - top_k)
        checks.check_range("groups", groups, 1, MAX_GROUPS)
        checks.check_range("top_groups", top_groups, 1, groups)
        if bias is not None:
            checks.check_tensor("bias", bias, checks.FLOATS)
        if select_on is None:
            select_on = "logit" if bias is None and groups == 1 else "score"
        elif select_on not in ("logit", "score"):
            raise BadValue("select_on", f"is {select_on!r}; expected 'logit' or 'score'")
        if weight_dtype not in checks.FLOATS:
            raise BadValue("weight_dtype", f"is {weight_dtype}; expected one of {checks.FLOATS}")
        checks.initialize(
            self,
            top_k=top_k,
            scoring=checks.as_member("scoring", scoring, Scoring),
            renormalize=bool(renormalize),
            bias=bias,
            groups=groups,
            top_groups=top_groups,
            scale=checks.as_float("scale", scale),
            select_on=select_on,
            shared_experts=shared_experts,
            weight_dtype=weight_dtype,
            floor_sum=bool(floor_sum),
        )
        self._freeze()

    @property
    def slots(self) -> int:
        """Experts that each token visits."""
        return self.top_k + self.shared_experts


def fp32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A router's logits. In 16 bits they tie, and then choose other experts."""
    with torch.autocast(x.device.type, enabled=False):
        return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


def check_choosable(routing: Routing, experts: int) -> None:
    """Whether the rule can make its choice among that many routed experts."""
    size = experts // routing.groups
    if experts % routing.groups:
        raise BadValue(
            "groups",
            f"is {routing.groups}; expected a number that splits {experts} experts "
            "into equal groups",
        )
    if routing.top_k > routing.top_groups * size:
        among = f" of top_groups = {routing.top_groups} groups" if routing.groups > 1 else ""
        raise BadValue(
            "top_k",
            f"is {routing.top_k}; expected at most the {routing.top_groups * size} experts{among}",
        )


@dataclass(eq=False)
class Logits:
    """A choice still to be made. The first T rows of `ids_out` receive the chosen ids."""

    logits: Tensor
    routing: Routing
    ids_out: Tensor | None = None

    def __post_init__(self) -> None:
        logits, routing, ids_out = self.logits, self.routing, self.ids_out
        checks.check_tensor("logits", logits, checks.FLOATS)
        checks.check_type("routing", routing, Routing)
        most = MAX_EXPERTS - routing.shared_experts
        if logits.ndim != 2 or not routing.top_k <= logits.shape[1] <= most:
            expected = f"[tokens, experts] with top_k = {routing.top_k} to {most} experts"
            raise checks.shape_error("logits", logits, expected)
        tokens, experts = logits.shape
        if logits.stride(1) != 1 and not logits.is_contiguous():
            raise BadValue("logits", f"has strides {logits.stride()}; expected dense rows")
        if routing.bias is not None:
            checks.check_dense("bias", routing.bias, checks.FLOATS, (experts,), logits.device)
        check_choosable(routing, experts)
        if routing.groups == experts:  # a group's key is its one expert's, so none needs dropping
            self.routing = replace(routing, groups=1, top_groups=1)
        if ids_out is not None:
            checks.check_tensor("ids_out", ids_out, (torch.int16,), logits.device)
            checks.check_contiguous("ids_out", ids_out)
            if ids_out.shape[1:] != (routing.slots,) or ids_out.shape[0] < tokens:
                expected = f"[{tokens} or more, {routing.slots}]"
                raise checks.shape_error("ids_out", ids_out, expected)

    @property
    def slots(self) -> int:
        return self.routing.slots

    @property
    def weight_dtype(self) -> torch.dtype:
        return self.routing.weight_dtype

    @property
    def differentiable(self) -> dict[str, Tensor | None]:
        return {"logits": self.logits}


@dataclass(eq=False)
class Choices:
    """A choice already made: [T, k] global ids, and their weights (None means ones).

    If `packed`, each int32 holds `id << 16 | bits of the BF16 weight`. `num_experts` counts those
    that the ids were chosen among. It tells a plan what load to expect. So does `dispatched`: an
    all-to-all has sent only tokens that have an expert here.
    """

    weights: Tensor | None
    ids: Tensor
    packed: bool = False
    num_experts: int | None = None
    dispatched: bool = False

    def __post_init__(self) -> None:
        ids = self.ids
        dtypes = (torch.int32,) if self.packed else (torch.int32, torch.int64)
        checks.check_tensor("ids", ids, dtypes)
        if ids.ndim != 2 or not 1 <= ids.shape[1] <= MAX_SLOTS:
            raise checks.shape_error("ids", ids, f"[tokens, 1 to {MAX_SLOTS}]")
        checks.check_contiguous("ids", ids)
        if self.weights is not None:
            if self.packed:
                raise BadValue("weights", "was given, but packed ids already hold the weights")
            checks.check_dense("weights", self.weights, checks.FLOATS, ids.shape, ids.device)

    @property
    def slots(self) -> int:
        return self.ids.shape[1]

    @property
    def weight_dtype(self) -> torch.dtype:
        if self.weights is not None:
            return self.weights.dtype
        return torch.bfloat16 if self.packed else torch.float32

    @property
    def differentiable(self) -> dict[str, Tensor | None]:
        return {"weights": self.weights}


@dataclass(eq=False)
class Counts:
    """No choice: the tokens lie in a batch of `capacity` for each local expert.

    The first `counts[e]` of batch e exist. `expected` tells a plan about how many that will be.
    """

    counts: Tensor
    capacity: int
    expected: int = (
        32  # its tiles are nearly as quick on fewer tokens, and hold up to thrice as many
    )

    def __post_init__(self) -> None:
        checks.check_tensor("counts", self.counts, (torch.int32,))

    @property
    def num_experts(self) -> int:
        return self.counts.numel()

    @property
    def slots(self) -> int:
        return 1

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.float32

    @property
    def differentiable(self) -> dict[str, Tensor | None]:
        return {}


Choice = Logits | Choices | Counts


def sent_from(arrived: int, slots: int, local_share: float) -> int:
    """How many tokens all ranks are likely to have, if so many have an expert here."""
    return round(arrived / (1 - max(1 - local_share, 0) ** slots))
