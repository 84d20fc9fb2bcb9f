"""Keel's own arithmetic: C++ plans a call, and the operator launches the plan."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ... import native
from ...call import size_rule
from ...call.arguments import KERNEL_DTYPES
from ...call.cancelling import paced
from ...call.layouts import Call
from ...call.sparsity import BlockMask, Ranges, Sparse, Sparsity, merge_ranges
from ...errors import DeviceFault, Unsupported
from ...safety import gate

_ABSENT = torch.empty(0, device="cpu")
NEEDS_GRADIENTS = "the inputs need gradients, and INT8 attention has no backward pass"
FEWEST_SPARSE_ROWS = 4096  # Shorter calls do not repay ordering their rows.


class Held(NamedTuple):
    """`Options.part`, for a caller that holds the packed K and V."""

    part: object  # A native `Part`.
    scale: float  # By which K is packed.


@dataclass(frozen=True, slots=True, eq=False)
class Plan:
    kernel: str
    scratch_bytes: int
    encoded: Tensor  # The native plan, as bytes on the CPU for the operator.
    pieces: range
    splits: int  # Runs of keys that are attended apart and then merged.
    no_bytes: Tensor  # On the call's device. Scratch comes sooner from its `new_empty` than by naming a dtype.
    sparse_tiles: int  # The pairs of a block and a tile that each head chooses among. 0 for a dense plan.
    attends: bool  # False if it only packs.
    scale: float
    query_gain: float  # The call's scale over that.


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
    call: Call, kernel: str | None, scratch_limit: int | None, refused: tuple[str, ...], exact_rows: Ranges | None
) -> Plan:
    """For the best kernel not `refused` of the family or name `kernel`, sparse if `exact_rows`. Raises Unsupported."""
    module, rows = native.load(), (call.shape.queries, call.shape.keys)
    held = call.options.part if isinstance(call.options.part, Held) else Held(module.Part.WHOLE, call.scale)
    if exact_rows is not None and min(rows) < FEWEST_SPARSE_ROWS:
        raise Unsupported(f"the call has fewer than {FEWEST_SPARSE_ROWS:,} queries or keys")
    exact = None if exact_rows is None else merge_ranges(exact_rows, min(max(rows), 1 << 30), module.MOST_EXACT_RANGES)
    preferred = "" if call.gpu is None else size_rule.rule(call.gpu).kernel
    with native_refusals():
        made = module.Plan(
            module.Problem(call.shape, call.mask_shape(), call.options.causal, exact, held.part, call.block_size),
            module.Options(call.options.backend == "precise", kernel or "", preferred, refused, scratch_limit),
            None if call.gpu is None else native.card(call.gpu),
        )
    return Plan(
        kernel=made.kernel,
        scratch_bytes=made.scratch_bytes,
        encoded=torch.frombuffer(bytearray(bytes(made)), dtype=torch.uint8),
        pieces=range(made.pieces),
        splits=made.splits,
        no_bytes=torch.empty(0, dtype=torch.uint8, device=call.device),
        sparse_tiles=0 if exact is None else made.tile_pairs,
        attends=held.part != module.Part.PACK,
        scale=held.scale,
        query_gain=call.scale / held.scale if held.scale else 1.0,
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
    sparse: Sparsity | None,
) -> None:
    """Packs k and v into `scratch`, and attends into `out` and `lse`. Raises Unsupported or DeviceFault."""
    operator = native.operator()
    stream = 0 if call.gpu is None or q.is_cpu else torch._C._cuda_getCurrentRawStream(call.gpu)
    mask, lse = _ABSENT if mask is None else mask, _ABSENT if lse is None else lse
    tolerance, density = (
        (sparse.tolerance or 0.0, sparse.density or 0.0)
        if plan.sparse_tiles and isinstance(sparse, Sparse)
        else (0.0, 0.0)
    )
    keep = sparse.keep if isinstance(sparse, BlockMask) else _ABSENT
    encoded, scale, gain = plan.encoded, plan.scale, plan.query_gain
    for piece in plan.pieces if len(plan.pieces) == 1 else paced(plan.pieces, call.device):
        if status := operator(
            q, k, v, mask, keep, out, lse, scratch, encoded, scale, gain, tolerance, density, piece, stream
        ):
            raise _failure(status, call.gpu)


def outcomes(scratch: Tensor, heads: int) -> Tensor:
    """What a sparse call chose for each head, which it leaves at the start of scratch."""
    return scratch[: heads * native.load().OUTCOME_BYTES].view(heads, -1)


def read_outcome(outcomes: Tensor, field: str, dtype: torch.dtype) -> Tensor:
    return outcomes.view(dtype)[:, native.load().OUTCOME_OFFSETS[field] // dtype.itemsize]


def _failure(status: int, device: int | None) -> Exception:
    module = native.load()
    if device is not None and module.is_fatal(status):
        return DeviceFault(gate.note_fault(device, status))
    return Unsupported(f"the INT8 kernel could not be launched: {module.operator_error()}")
