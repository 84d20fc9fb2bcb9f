"""Decides which path and kernel a call takes. Nothing here sees a tensor or launches anything."""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import torch

from . import fallback, int8, native, size_rule
from .call import Call
from .errors import Unsupported
from .sparsity import Sparse

_MOST_ROUTES = 1024


class Obstacles(NamedTuple):
    """What a call met when it tried to run. Any of it can change between two calls, so each call starts with none."""

    refused: tuple[str, ...] = ()  # Kernels that the safety gate turned down,
    refusal: str | None = None  # and its reason for the first.
    no_room_for: tuple[str, int] | None = None  # A kernel, and the bytes of scratch that it could not get.
    failure: str | None = None  # Why a launch failed.
    no_cudnn: bool = False  # cuDNN is turned off, or does not take the call.
    few_keys: bool = False  # The mask leaves too few visible.


@dataclass(frozen=True, slots=True)
class Route:
    """Which path and kernel a call takes, its plan, and why."""

    call: Call
    obstacles: Obstacles
    backend: str  # "int8", "precise" or "pytorch".
    kernel: str | None  # "reference" on the CPU, and None on PyTorch.
    plan: int8.Plan | fallback.Fit
    reason: str | None = None  # Why the call goes to PyTorch, if that was not asked for.
    log_level: int = logging.NOTSET  # INFO if the reason is a choice, and WARNING if it is a refusal.
    why_dense: str | None = None  # If the call asks for sparsity.
    fewest_keys: int = 0  # That the mask must leave visible, for the call to keep to this route.


known: dict[object, Route] = {}


def find(key: object, call: Call, obstacles: Obstacles) -> Route:
    """The route that is kept under `key`, made if there is none."""
    if (route := known.get(key)) is None:
        if len(known) >= _MOST_ROUTES:
            known.clear()
        route = known[key] = make_route(call, obstacles)
    return route


def forget_routes() -> None:
    """For after the size rule has changed."""
    known.clear()


def make_route(call: Call, obstacles: Obstacles) -> Route:
    """Raises Unsupported if no kernel takes the call and it may not fall back."""
    options = call.options
    fit = fallback.fit(call, cudnn=not obstacles.no_cudnn)

    why_not_sparse: str | None = None

    def on_pytorch(reason: str | None, log_level: int) -> Route:
        why_dense = why_not_sparse or reason or "PyTorch's attention is dense"
        return Route(call, obstacles, "pytorch", None, fit, reason, log_level, why_dense if options.sparse else None)

    if options.backend == "pytorch" or 0 in call.shape:
        return on_pytorch(None, logging.NOTSET)
    try:
        int8.require_kernel(call)
        is_free = options.backend == "auto" and options.kernel is None
        fewest_keys = native.load().FEWEST_KEYS if is_free and call.mask is not None else 0
        if obstacles.few_keys:
            reason = f"8-bit weights are not accurate enough where a mask leaves fewer than {fewest_keys:,} keys"
            return on_pytorch(reason, logging.INFO)
        plan, why_not_sparse = _sparse_plan(call, obstacles) if options.sparse else (None, None)
        if is_free and (plan is None or call.gpu is None) and (choice := _why_pytorch_is_better(call, fit)):
            return on_pytorch(choice, logging.INFO)
        plan = plan or _plan_around(obstacles, call, None)
    except Unsupported as error:
        if not options.may_fall_back:
            raise
        return on_pytorch(str(error), logging.WARNING)
    backend = "precise" if options.backend == "precise" else "int8"
    kernel = "reference" if call.gpu is None else plan.kernel
    return Route(call, obstacles, backend, kernel, plan, why_dense=why_not_sparse, fewest_keys=fewest_keys)


def _sparse_plan(call: Call, obstacles: Obstacles) -> tuple[int8.Plan | None, str | None]:
    """Or why there is none. The dense kernels may still take the call."""
    try:
        plan = _plan_around(obstacles, call, call.options.sparse)
    except Unsupported as error:
        return None, str(error)
    return None if plan.why_dense else plan, plan.why_dense


def _why_pytorch_is_better(call: Call, fit: fallback.Fit) -> str | None:
    if call.gpu is None:
        return "PyTorch is the fast path on the CPU"
    mask, slow_in_pytorch = call.mask, call.q.dtype == torch.float32 or fit is fallback.Fit.IN_PIECES
    by_entry = mask is not None and mask.shape[2] > 1 and (mask.dtype != torch.bool or mask.strides[3] != 1)
    if by_entry and not slow_in_pytorch:
        return "PyTorch is faster on masks that the kernels must read one entry at a time"
    with int8.native_refusals():
        model = size_rule.rule(call.gpu).model
        return model.objection(call.shape, call.mask_shape(), call.options.causal, slow_in_pytorch) or None


def _plan_around(obstacles: Obstacles, call: Call, sparse: Sparse | None) -> int8.Plan:
    if obstacles.failure:
        raise Unsupported(obstacles.failure)
    if obstacles.no_room_for:
        kernel, too_much = obstacles.no_room_for  # With the same kernel, the result's bits stay the same.
        plan = int8.make_plan(call, kernel, too_much // 2, obstacles.refused, sparse)
        if plan.scratch_bytes >= too_much:
            raise Unsupported(
                f"there is not enough free memory for one head's {'sparse' if sparse else 'INT8'} scratch"
            )
        return plan
    try:
        return int8.make_plan(call, call.options.kernel, call.options.scratch_limit, obstacles.refused, sparse)
    except Unsupported:
        if obstacles.refusal is None:
            raise
        raise Unsupported(obstacles.refusal) from None
