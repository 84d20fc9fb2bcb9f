"""Runs a call: finds its route, and follows it to the INT8 kernels or to PyTorch."""

import logging

import torch
from torch import Tensor, empty_like, is_grad_enabled, strided
from torch._C import _is_any_autocast_enabled

from . import arguments, auditing, fallback, forms, int8, overlap, routing, sdpa, visible_keys
from .arguments import Given, Stage
from .call import Result, describe, new_lse
from .errors import Unsupported
from .int8 import Plan
from .log import log_once
from .routing import Obstacles, Route
from .safety import gate


def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None, given: Given) -> Result:
    # A model repeats a few calls thousands of times, and checking one costs more than a short call's kernels. Calls
    # with equal signatures pass the same checks and make the same `Call`.
    signature = route = None
    try:
        if q.layout is k.layout is v.layout is strided and (mask is None or not mask.requires_grad):
            # fmt: off
            signature = (
                q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
                q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
                is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
                _is_any_autocast_enabled() and forms.autocast_dtype(q),
                mask is None or (type(mask), mask.shape, mask.stride(), mask.dtype, mask.device),
                given, type(given[0]), type(given[1]), type(given[2]), type(given[3]),  # 1 equals True and 1.0.
            )
            # fmt: on
            route = routing.known.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # The checks say what is wrong.
        signature = None
    if route is None:
        if not forms.is_standard(q, k, v, mask):
            return forms.run_standard(run, q, k, v, mask, out, given)
        mask, options = arguments.checked(q, k, v, mask, given)
        call = describe(q, k, v, mask, options)
        route = routing.find(signature or call, call, Obstacles())
    elif mask is not None and (checked := route.call.mask):
        mask = mask.as_strided(checked.shape, checked.strides)
    if out is not None:
        arguments.check_out(out, q, k, v, mask)
        arguments.check_out_memory(out, q, k, v, mask)
        torch.autograd.graph.increment_version(out)  # Autograd does not see the operator write.
    return follow(route, q, k, v, mask, out)


def follow(
    route: Route, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None, packed: Tensor | None = None
) -> Result:
    """Takes another route round each obstacle that it meets. `packed` is the scratch, if the caller holds that."""
    while True:
        if isinstance(plan := route.plan, Plan):
            outcome = _on_int8(route, plan, q, k, v, mask, out, packed)
        else:
            outcome = _on_pytorch(route, plan, q, k, v, mask, out)
        if not isinstance(outcome, Obstacles):
            return outcome
        route = routing.find((route.call, outcome), route.call, outcome)


def _on_int8(
    route: Route,
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    packed: Tensor | None,
) -> Result | Obstacles:
    """If the output does not fit, the error is torch's own."""
    call, met = route.call, route.obstacles
    if route.fewest_keys and mask is not None and visible_keys.too_few(call, mask, route.fewest_keys):
        return met._replace(few_keys=True)
    if call.gpu is not None and (refusal := gate.refusal(call.gpu, plan.kernel)) is not None:
        return Obstacles(refused=(*met.refused, plan.kernel), refusal=met.refusal or refusal, no_cudnn=met.no_cudnn)
    if out is None:
        out = empty_like(q) if call.output_like_q else q.new_empty_strided(call.output.shape, call.output.strides)
    lse = new_lse(q) if call.options.return_lse else None
    try:
        scratch = plan.no_bytes.new_empty(plan.scratch_bytes) if packed is None else packed
    except torch.OutOfMemoryError:
        return met._replace(no_room_for=(plan.kernel, plan.scratch_bytes))
    gate.note_call(call.gpu, route.backend, route.kernel, call.shape, plan.scratch_bytes, None)
    try:
        int8.launch(call, plan, q, k, v, mask, out, lse, scratch)
    except Unsupported as failure:
        if overlap.same_view(out, q):
            raise Unsupported(f"{failure}. The call cannot be redone, since out may have overwritten q") from None
        return met._replace(failure=str(failure))
    if route.why_dense and (met.refusal or met.no_room_for):
        log_once(logging.WARNING, f"Keel runs some sparse calls dense: {route.why_dense}")
    if auditing.open_audits.get() and call.options.stage is not Stage.PACK:
        auditing.note(route, scratch)
    return out, lse


def _on_pytorch(
    route: Route, fit: fallback.Fit, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None
) -> Result | Obstacles:
    call, reason = route.call, route.reason
    if fit is fallback.Fit.WHOLE_ON_CUDNN and not sdpa.runs_on_cudnn(q, k, v, call.options.causal):
        return route.obstacles._replace(no_cudnn=True)
    if reason is not None:
        log_once(route.log_level, f"Keel uses PyTorch attention for some calls: {reason}")
    if auditing.open_audits.get():
        auditing.note(route)
    gate.note_call(call.gpu, route.backend, route.kernel, call.shape, 0, reason)
    return fallback.run(call, fit, q, k, v, mask, out)
