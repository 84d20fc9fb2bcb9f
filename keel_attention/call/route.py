"""Decides which backend and kernel a call takes. Nothing else does, and nothing here sees a tensor or launches."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import native
from ..backends.int8 import plan as int8
from ..backends.pytorch import pieces
from ..errors import Unsupported
from . import size_rule
from .layouts import Call
from .sparsity import Ranges

_MOST_ROUTES = 1024


class Obstacles(NamedTuple):
    """What a call met when it tried to run. Any of it can change between two calls, so each call starts with none."""

    refused: tuple[str, ...] = ()  # Kernels that the safety gate turned down, or sparse ones that did not launch,
    refusal: str | None = None  # and the reason for the first.
    no_room_for: tuple[str, int] | None = None  # A kernel, and the bytes of scratch that it could not get.
    failure: str | None = None  # Why a launch failed.
    no_cudnn: bool = False  # cuDNN is turned off, or does not take the call.
    few_keys: bool = False  # The mask leaves too few visible.


@dataclass(frozen=True, slots=True)
class Route:
    """Which backend and kernel a call takes, its plan, and why."""

    call: Call
    obstacles: Obstacles
    backend: str  # "int8", "precise" or "pytorch".
    kernel: str | None  # "reference" on the CPU, and None on PyTorch.
    plan: int8.Plan | pieces.Strategy
    why_dense: str | None = None  # If the call asks for sparsity.
    fallback_reason: str | None = None  # Why the call goes to PyTorch, if that was not asked for,
    refused: bool = False  # and whether Keel had no choice.
    fewest_keys: int = 0  # That the mask must leave visible, for the call to keep to this route.


known: OrderedDict[object, Route] = OrderedDict()


def find(key: object, call: Call, obstacles: Obstacles) -> Route:
    """The route that is kept under `key`. If there is none, a new one takes the place of the oldest."""
    if (route := known.get(key)) is None:
        route = known[key] = make_route(call, obstacles)
        if len(known) > _MOST_ROUTES:
            known.popitem(last=False)
    return route


def forget_routes() -> None:
    """For after the size rule has changed."""
    known.clear()


def make_route(call: Call, obstacles: Obstacles) -> Route:
    """Raises Unsupported if no kernel takes the call and it may not fall back."""
    options, why_dense = call.options, None
    strategy = pieces.choose_strategy(call, cudnn=not obstacles.no_cudnn)

    def on_pytorch(reason: str | None, refused: bool = False) -> Route:
        why = None if call.exact_rows is None else why_dense or reason or "PyTorch's attention is dense"
        return Route(call, obstacles, "pytorch", None, strategy, why, reason, refused)

    if options.backend == "pytorch" or 0 in call.shape:
        return on_pytorch(None)
    try:
        int8.require_kernel(call)
        is_free = options.backend == "auto" and options.kernel is None
        fewest_keys = native.load().FEWEST_KEYS if is_free and call.mask is not None and not call.block_size else 0
        if obstacles.few_keys:
            return on_pytorch(
                f"8-bit weights are not accurate enough where a mask leaves fewer than {fewest_keys:,} keys"
            )
        plan, why_dense = (None, None) if call.exact_rows is None else _sparse_plan(call, obstacles)
        if is_free and (plan is None or call.gpu is None) and (reason := _why_pytorch_is_better(call, strategy)):
            return on_pytorch(reason)
        plan = plan or _plan_around(obstacles, call, None)
    except Unsupported as error:
        if not options.may_fall_back:
            raise
        return on_pytorch(str(error), refused=True)
    backend = "precise" if options.backend == "precise" else "int8"
    kernel = "reference" if call.gpu is None else plan.kernel
    return Route(call, obstacles, backend, kernel, plan, why_dense, fewest_keys=fewest_keys)


def _sparse_plan(call: Call, obstacles: Obstacles) -> tuple[int8.Plan | None, str | None]:
    """Or why there is none. The dense kernels may still take the call."""
    try:
        return _plan_around(obstacles, call, call.exact_rows), None
    except Unsupported as error:
        return None, str(error)


def _why_pytorch_is_better(call: Call, strategy: pieces.Strategy) -> str | None:
    if call.gpu is None:
        return "PyTorch is the fast path on the CPU"
    if call.block_size and call.shape.keys >= native.load().FEWEST_KEYS:  # PyTorch skips no block.
        return None
    has_bfloat16 = native.card(call.gpu).capability >= 80
    on_tensor_cores = call.q.dtype == torch.float16 or (call.q.dtype == torch.bfloat16 and has_bfloat16)
    mask, slow_in_pytorch = call.mask, not on_tensor_cores or strategy is pieces.Strategy.IN_PIECES
    by_entry = mask is not None and mask.shape[2] > 1 and (mask.dtype != torch.bool or mask.strides[3] != 1)
    if by_entry and not slow_in_pytorch:
        return "PyTorch is faster on masks that the kernels must read one entry at a time"
    with int8.native_refusals():
        model = size_rule.rule(call.gpu).model
        return model.objection(call.shape, call.mask_shape(), call.options.causal, slow_in_pytorch) or None


def _plan_around(obstacles: Obstacles, call: Call, exact_rows: Ranges | None) -> int8.Plan:
    if obstacles.failure:
        raise Unsupported(obstacles.failure)
    if obstacles.no_room_for:
        kernel, too_much = obstacles.no_room_for  # With the same kernel, the result's bits stay the same.
        plan = int8.make_plan(call, kernel, too_much // 2, obstacles.refused, exact_rows)
        if plan.scratch_bytes >= too_much:
            raise Unsupported(
                f"there is not enough free memory for one head's {'INT8' if exact_rows is None else 'sparse'} scratch"
            )
        return plan
    try:
        return int8.make_plan(call, call.options.kernel, call.options.scratch_limit, obstacles.refused, exact_rows)
    except Unsupported:
        if obstacles.refusal is None:
            raise
        raise Unsupported(obstacles.refusal) from None
