"""Runs a call on Keel's own arithmetic: C++ plans it, torch allocates, and the operator launches."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import native, size_rule
from .arguments import KERNEL_DTYPES, Call
from .errors import DeviceFault, Unsupported
from .pacing import paced
from .safety import gate

_ABSENT = torch.empty(0, device="cpu")
NEEDS_GRADIENTS = "the inputs need gradients, and INT8 attention has no backward pass"


class _Plan(NamedTuple):
    kernel: str
    arguments: tuple[int, ...]
    scratch_bytes: int
    steps: int
    steps_per_piece: int


def require_kernel(call: Call) -> None:
    """Raises Unsupported if no kernel takes these tensors, whatever their sizes."""
    q = call.q
    if not (q.is_cuda and torch.version.hip is None) and not q.is_cpu:
        raise Unsupported(f"INT8 attention needs an NVIDIA GPU, and the tensors are on {q.device.type}")
    if not q.dtype == call.k.dtype == call.v.dtype:
        raise Unsupported("q, k and v have different dtypes")
    if q.dtype not in KERNEL_DTYPES or (call.mask is not None and call.mask.dtype == torch.float64):
        raise Unsupported("float64 has no INT8 kernel")
    if call.v.shape[3] != call.shape[5]:
        raise Unsupported("v's head size differs from q's")
    if call.needs_gradients():
        raise Unsupported(NEEDS_GRADIENTS)
    native.operator()


@contextmanager
def native_refusals() -> Iterator[None]:
    module = native.load()
    try:
        yield
    except module.Unsupported as reason:
        raise Unsupported(str(reason)) from None


def run(call: Call, device: int | None, backend: str, kernel: str | None) -> tuple[Tensor, Tensor | None]:
    """Raises Unsupported, or torch's own error if the output does not fit."""
    operator = native.operator()
    q = call.q
    problem = (device, call.shape, call.mask_shape(), call.causal, backend == "precise")
    plan = _admitted_plan(problem, kernel, call.scratch_limit)

    out = call.new_output()
    lse = call.new_lse() if call.return_lse else None
    plan, scratch = _with_scratch(q, plan, problem)
    kernel = "reference" if device is None else plan.kernel
    gate.note_call(device, backend, kernel, call.shape, plan.scratch_bytes, None)

    stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
    mask = _ABSENT if call.mask is None else call.mask
    arguments = (q, call.k, call.v, mask, out, _ABSENT if lse is None else lse, scratch, call.scale, call.causal)
    firsts = range(0, plan.steps, plan.steps_per_piece)
    for first in paced(firsts, q.device) if len(firsts) > 1 else firsts:
        if status := operator(*arguments, *plan.arguments, first, first + plan.steps_per_piece, stream):
            raise _failure(status, device)
    return out, lse


def _admitted_plan(problem: tuple[Any, ...], kernel: str | None, limit: int) -> _Plan:
    """The plan for the best kernel that the safety gate lets run."""
    device = problem[0]
    if device is None:
        return _plan(problem, kernel or "", limit, "", ())
    refused: tuple[str, ...] = ()
    first_refusal = None
    while True:
        try:
            plan = _plan(problem, kernel or "", limit, size_rule.rule(device).kernel, refused)
        except Unsupported:
            if first_refusal is None:
                raise
            raise Unsupported(first_refusal) from None
        if (refusal := gate.refusal(device, plan.kernel)) is None:
            return plan
        first_refusal = first_refusal or refusal
        refused += (plan.kernel,)


@functools.lru_cache(maxsize=512)
def _plan(problem: tuple[Any, ...], kernel: str, limit: int, preferred: str, refused: tuple[str, ...]) -> _Plan:
    device, *rest = problem
    with native_refusals():
        made = native.load().plan(
            None if device is None else native.card(device), *rest, kernel, limit, preferred, refused
        )
    return _Plan(made.kernel, tuple(made.arguments), made.scratch_bytes, made.steps, made.steps_per_piece)


def _with_scratch(like: Tensor, plan: _Plan, problem: tuple[Any, ...]) -> tuple[_Plan, Tensor]:
    """Halves the scratch until it can be allocated. The result's bits stay the same."""
    while True:
        try:
            return plan, like.new_empty(plan.scratch_bytes, dtype=torch.uint8)
        except torch.OutOfMemoryError:
            smaller = _plan(problem, plan.kernel, plan.scratch_bytes // 2, "", ())
            if smaller.scratch_bytes >= plan.scratch_bytes:
                raise Unsupported("there is not enough free memory for one head's INT8 scratch") from None
            plan = smaller


def _failure(status: int, device: int | None) -> Exception:
    module = native.load()
    if device is not None and module.is_fatal(status):
        return DeviceFault(gate.note_fault(device, status))
    return Unsupported(f"the INT8 kernel could not be launched: {module.operator_error()}")
