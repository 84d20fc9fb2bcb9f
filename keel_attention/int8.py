"""Runs a call on Keel's own arithmetic: C++ plans it, torch allocates, and the operator launches."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import native, size_rule
from .arguments import KERNEL_DTYPES, Call, Result, Runner
from .errors import DeviceFault, Unsupported
from .pacing import paced
from .safety import gate

_ABSENT = torch.empty(0, device="cpu")
NEEDS_GRADIENTS = "the inputs need gradients, and INT8 attention has no backward pass"


@dataclass(frozen=True, slots=True)
class _Plan:
    kernel: str
    scratch_bytes: int
    order: Tensor  # For the operator.
    pieces: range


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


def runner(call: Call, backend: str, kernel: str | None) -> Runner:
    """Both this and what it returns raise Unsupported. If the output does not fit, the error is torch's own."""
    operator = native.operator()
    device, limit, sizes = call.device_index(), call.scratch_limit, call.shape
    problem = (device, sizes, call.mask_shape(), call.causal, backend == "precise")
    best = _plan(problem, kernel or "", limit, "" if device is None else size_rule.rule(device).kernel, ())
    shape, strides, scale, return_lse = call.output_shape(), call.output_strides(), call.scale, call.return_lse

    def noter(plan: _Plan) -> Callable[[], object]:
        name = "reference" if device is None else plan.kernel
        return gate.noter(device, backend, name, sizes, plan.scratch_bytes, None)

    best_may_run, note_best = gate.admitter(device, best.kernel), noter(best)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Result:
        plan = best if best_may_run() else _admitted_plan(problem, kernel, limit)
        out = q.new_empty_strided(shape, strides)
        lse = q.new_empty(shape[:3], dtype=torch.float32) if return_lse else _ABSENT
        while True:
            try:
                scratch = q.new_empty(plan.scratch_bytes, dtype=torch.uint8)
                break
            except torch.OutOfMemoryError:
                plan = _smaller(plan, problem)
        (note_best if plan is best else noter(plan))()

        stream = 0 if device is None else torch._C._cuda_getCurrentRawStream(device)
        mask = _ABSENT if mask is None else mask
        for piece in plan.pieces if len(plan.pieces) == 1 else paced(plan.pieces, q.device):
            if status := operator(q, k, v, mask, out, lse, scratch, plan.order, scale, piece, stream):
                raise _failure(status, device)
        return out, lse if return_lse else None

    return run


def _admitted_plan(problem: tuple[Any, ...], kernel: str | None, limit: int) -> _Plan:
    """The plan for the best kernel that the safety gate lets run."""
    device = problem[0]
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
    return _Plan(made.kernel, made.scratch_bytes, torch.frombuffer(made.order, dtype=torch.uint8), range(made.pieces))


def _smaller(plan: _Plan, problem: tuple[Any, ...]) -> _Plan:
    """With half the scratch. The result's bits stay the same."""
    smaller = _plan(problem, plan.kernel, plan.scratch_bytes // 2, "", ())
    if smaller.scratch_bytes >= plan.scratch_bytes:
        raise Unsupported("there is not enough free memory for one head's INT8 scratch") from None
    return smaller


def _failure(status: int, device: int | None) -> Exception:
    module = native.load()
    if device is not None and module.is_fatal(status):
        return DeviceFault(gate.note_fault(device, status))
    return Unsupported(f"the INT8 kernel could not be launched: {module.operator_error()}")
