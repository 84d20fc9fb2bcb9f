"""Runs a call: finds its route, follows it, and asks for another if it meets an obstacle."""

import logging

import torch
from torch import Tensor, empty_like, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from ..backends.int8 import plan as int8
from ..backends.int8.plan import Plan
from ..backends.pytorch import pieces, sdpa
from ..errors import Unsupported, may_retry
from ..log import log_once
from ..safety import gate
from . import arguments, forms, overlap, visible_keys
from .audit import note, open_audits
from .layouts import Result, describe, new_lse
from .options import Options, checked_options
from .route import Obstacles, Route, find, known
from .sparsity import BlockMask, Sparsity


def run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    options: Options,
    sparse: Sparsity | None,
    packed: Tensor | None = None,
) -> Result:
    """Takes unchecked arguments. `packed` is the scratch, if the caller holds that."""
    # A model repeats a few calls thousands of times, and checking one costs more than a short call's kernels. Calls
    # with equal signatures pass the same checks and make the same `Call`.
    signature = route = None
    try:
        if (mask is None or not mask.requires_grad) and forward_ad._current_level < 0:
            # fmt: off
            signature = (
                q.shape, k.shape, v.shape, q.stride(), k.stride(), v.stride(), q.dtype, k.dtype, v.dtype,
                q.device, k.device, v.device, (q.data_ptr() | k.data_ptr() | v.data_ptr()) & 15,
                is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad),
                _is_any_autocast_enabled() and forms.autocast_dtype(q),
                mask is None or (type(mask), mask.shape, mask.stride(), mask.dtype, mask.device),
                sparse is None or (sparse.size if isinstance(sparse, BlockMask) else (type(sparse), sparse.exact_rows)),
                # With their types, since 1 equals True and 1.0.
                options, type(options.scale), type(options.causal), type(options.return_lse),
                type(options.scratch_limit),
            )
            # fmt: on
            route = known.get(signature)
    except (AttributeError, TypeError, RuntimeError):  # Not dense tensors, or the like. The checks will say.
        signature = None
    if route is None:
        if not forms.is_standard(q, k, v, mask):
            return forms.run_standard(run, q, k, v, mask, out, options, sparse)
        mask = arguments.checked(q, k, v, mask)
        call = describe(q, k, v, mask, checked_options(options, sparse, takes_blocks=True), sparse)
        route = find(signature or call, call, Obstacles())
    elif mask is not None and (checked := route.call.mask):
        mask = mask.as_strided(checked.shape, checked.strides)
    if route.call.block_size and isinstance(sparse, BlockMask):
        sparse.check(q, k)
    if out is not None:
        arguments.check_out(out, q, k, v, mask)
        arguments.check_out_memory(out, q, k, v, mask)
        torch.autograd.graph.increment_version(out)  # Autograd does not see the operator write.
    while True:  # Takes another route round each obstacle.
        if isinstance(plan := route.plan, Plan):
            outcome = _on_int8(route, plan, q, k, v, mask, out, sparse, packed)
        else:
            outcome = _on_pytorch(route, plan, q, k, v, mask, out, sparse if isinstance(sparse, BlockMask) else None)
        if not isinstance(outcome, Obstacles):
            return outcome
        route = find((route.call, outcome), route.call, outcome)


def _on_int8(
    route: Route,
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    sparse: Sparsity | None,
    packed: Tensor | None,
) -> Result | Obstacles:
    """If the output does not fit, the error is torch's own."""
    call, met = route.call, route.obstacles
    if route.fewest_keys and mask is not None and visible_keys.too_few(call, mask, route.fewest_keys):
        return met._replace(few_keys=True)
    if call.gpu is not None and (refusal := gate.refusal(call.gpu, plan.kernel)) is not None:
        return _refusing(plan.kernel, refusal, met)
    if not plan.attends:
        out = q.new_empty(1).expand(q.shape)  # The operator wants one, and writes nothing there.
    elif out is None:
        out = empty_like(q) if call.output_like_q else q.new_empty_strided(call.output.shape, call.output.strides)
    lse = new_lse(q) if call.options.return_lse else None
    try:
        scratch = plan.no_bytes.new_empty(plan.scratch_bytes) if packed is None else packed
    except RuntimeError as error:
        if not may_retry(error):
            raise
        return met._replace(no_room_for=(plan.kernel, plan.scratch_bytes))
    gate.note_call(call.gpu, route.backend, route.kernel, call.shape, plan.scratch_bytes, None)
    try:
        int8.launch(call, plan, q, k, v, mask, out, lse, scratch, sparse)
    except Unsupported as failure:
        if overlap.same_view(out, q):
            raise Unsupported(f"{failure}. The call cannot be redone, since out may have overwritten q") from None
        if plan.sparse_tiles:  # The dense kernels need none of its other stages.
            return _refusing(plan.kernel, str(failure), met)
        return met._replace(failure=str(failure))
    if route.why_dense and (met.refusal or met.no_room_for):
        log_once(logging.WARNING, f"Keel runs some sparse calls dense: {route.why_dense}")
    if open_audits.get() and plan.attends:
        note(route, sparse, scratch)
    return out, lse


def _refusing(kernel: str, reason: str, met: Obstacles) -> Obstacles:
    return Obstacles(refused=(*met.refused, kernel), refusal=met.refusal or reason, no_cudnn=met.no_cudnn)


def _on_pytorch(
    route: Route,
    strategy: pieces.Strategy,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    blocks: BlockMask | None,
) -> Result | Obstacles:
    call, reason = route.call, route.fallback_reason
    if strategy is pieces.Strategy.WHOLE_ON_CUDNN and not sdpa.runs_on_cudnn(q, k, v, call.options.causal):
        return route.obstacles._replace(no_cudnn=True)
    if reason is not None:
        log_once(
            logging.WARNING if route.refused else logging.INFO, f"Keel uses PyTorch attention for some calls: {reason}"
        )
    if open_audits.get():
        note(route, blocks)
    gate.note_call(call.gpu, route.backend, route.kernel, call.shape, 0, reason)
    return pieces.run(call, strategy, q, k, v, mask, out, blocks)
