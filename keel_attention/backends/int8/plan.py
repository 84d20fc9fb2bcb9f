"""Keel's own arithmetic: C++ plans a call, and the operator launches the plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from . import native, size_rule
from .arguments import KERNEL_DTYPES
from .call import Call
from .errors import DeviceFault, Unsupported
from .pacing import paced
from .safety import gate
from .sparsity import Sparse

_ABSENT = torch.empty(0, device="cpu")
NEEDS_GRADIENTS = "the inputs need gradients, and INT8 attention has no backward pass"


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    kernel: str
    scratch_bytes: int
    order: Tensor  # The planner's decisions, as bytes on the CPU for the operator.
    pieces: range
    no_bytes: Tensor  # On the call's device. Scratch comes sooner from its `new_empty` than by naming a dtype.
    sparse_tiles: int  # The pairs of a block and a tile that each head chooses among. 0 for a dense plan.
    why_dense: str | None  # If sparsity was asked for.


def require_kernel(call: Call) -> None:
    """Raises Unsupported if no kernel takes such tensors, whatever their sizes."""
    if not (call.device.type == "cuda" and torch.version.hip is None) and call.device.type != "cpu":
        raise Unsupported(f"INT8 attention needs an NVIDIA GPU, and the tensors are on {call.device.type}")
    if not call.q.dtype == call.k.dtype == call.v.dtype:
        raise Unsupported("q, k and v have different dtypes")
    if call.q.dtype not in KERNEL_DTYPES or (call.mask is not None and call.mask.dtype == torch.float64):
        raise Unsupported("float64 has no INT8 kernel")
    if call.v.shape[3] != call.q.shape[3]:
        raise Unsupported("v's head size differs from q's")
    if call.needs_gradients:
        raise Unsupported(NEEDS_GRADIENTS)
    native.operator()


@contextmanager
def native_refusals() -> Iterator[None]:
    module = native.load()
    try:
        yield
    except module.Unsupported as reason:
        raise Unsupported(str(reason)) from None


def make_plan(
    call: Call, kernel: str | None, scratch_limit: int | None, refused: tuple[str, ...], sparse: Sparse | None
) -> Plan:
    """For the best kernel that is not `refused`, of the family or name `kernel`. Raises Unsupported."""
    with native_refusals():
        made = native.load().plan(
            card=None if call.gpu is None else native.card(call.gpu),
            shape=call.shape,
            mask=call.mask_shape(),
            causal=call.options.causal,
            precise=call.options.backend == "precise",
            kernel=kernel or "",
            scratch_limit=scratch_limit,
            preferred="" if call.gpu is None else size_rule.rule(call.gpu).kernel,
            refused=refused,
            sparse=sparse and sparse.for_planner(min(max(call.shape[3:5]), 1 << 30)),
            stage=native.load().Stage(call.options.stage.value),
        )
    order, no_bytes = (
        torch.frombuffer(made.order, dtype=torch.uint8),
        torch.empty(0, dtype=torch.uint8, device=call.device),
    )
    return Plan(
        made.kernel, made.scratch_bytes, order, range(made.pieces), no_bytes, made.sparse_tiles, made.why_dense or None
    )


def launch(
    call: Call,
    plan: Plan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    scratch: Tensor,
) -> None:
    """Packs k and v into `scratch`, and attends into `out` and `lse`. Raises Unsupported or DeviceFault."""
    operator = native.operator()
    stream = 0 if call.gpu is None or q.is_cpu else torch._C._cuda_getCurrentRawStream(call.gpu)
    mask, lse = _ABSENT if mask is None else mask, _ABSENT if lse is None else lse
    for piece in plan.pieces if len(plan.pieces) == 1 else paced(plan.pieces, call.device):
        if status := operator(q, k, v, mask, out, lse, scratch, plan.order, call.options.scale, piece, stream):
            raise _failure(status, call.gpu)


def _failure(status: int, device: int | None) -> Exception:
    module = native.load()
    if device is not None and module.is_fatal(status):
        return DeviceFault(gate.note_fault(device, status))
    return Unsupported(f"the INT8 kernel could not be launched: {module.operator_error()}")
