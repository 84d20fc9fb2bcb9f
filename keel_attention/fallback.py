"""The guarded PyTorch path.

PyTorch's fused kernels index with 32 bits, want aligned rows, and fall to a quadratic-memory path on what they do not
take. So a call that is large, long or oddly laid out runs in pieces: a group of heads at a time, on compact copies.
"""

import enum
import functools
import itertools
import math

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from . import exact
from .arguments import Call, Result, Runner
from .pacing import paced
from .safety import gate

_INDEX_LIMIT = 1 << 31
_GRID_LIMIT = 1 << 15
_PIECE_SECONDS = 0.25
_FEWEST_ROWS = 16
_OLDEST_TESTED_CUDNN = 91900


class Fit(enum.Enum):
    """Whether PyTorch can be given a call's tensors as they are, in one short call."""

    WHOLE = enum.auto()
    WHOLE_ON_CUDNN = enum.auto()  # Its offsets pass 2^31, which only cuDNN takes.
    IN_PIECES = enum.auto()


def fit(call: Call) -> Fit:
    if not _short_and_plain(call):
        return Fit.IN_PIECES
    if all(_reach(tensor) < _INDEX_LIMIT for tensor in (call.q, call.k, call.v)):
        return Fit.WHOLE
    tested = call.q.is_cuda and call.mask is None and (torch.backends.cudnn.version() or 0) >= _OLDEST_TESTED_CUDNN
    return Fit.WHOLE_ON_CUDNN if tested else Fit.IN_PIECES


def picks_cudnn(call: Call) -> bool:
    """This depends on PyTorch's settings of the moment, so it must be asked at each call."""
    grouped = call.shape[1] != call.shape[2]
    choice = torch._fused_sdp_choice(call.q, call.k, call.v, is_causal=call.causal, enable_gqa=grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def runner(call: Call, reason: str | None) -> Runner:
    """`reason` is why the call is here, if that was not asked for."""
    note = gate.noter(call.device_index(), "pytorch", None, call.shape, 0, reason)
    found, make = fit(call), call.maker()
    whole, on_cudnn = found is Fit.WHOLE, found is Fit.WHOLE_ON_CUDNN
    attend = exact.attender(call)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Result:
        note()
        if whole or (on_cudnn and picks_cudnn(make(q, k, v, mask))):
            try:
                return attend(q, k, v, mask), None
            except torch.OutOfMemoryError:
                pass
        return _in_pieces_that_fit(make(q, k, v, mask))

    return run


def in_one_piece(call: Call) -> Result:
    """With no guards, for torch.compile to trace."""
    q, k, v = (tensor.to(_common_dtype(call)) for tensor in (call.q, call.k, call.v))
    return _piece(call, q, k, v, call.mask, 0)


def _piece(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first_row: int) -> Result:
    causal = call.causal
    if causal and (first_row or mask is not None or call.return_lse):
        mask, causal = exact.with_causality(mask, q, k, first_row), False
    out = exact.attend(q, k, v, mask, call.scale, causal).to(call.q.dtype)
    return out, exact.log_sum_exp(q, k, mask, call.scale) if call.return_lse else None


def _common_dtype(call: Call) -> torch.dtype:
    return torch.promote_types(torch.promote_types(call.q.dtype, call.k.dtype), call.v.dtype)


def _short_and_plain(call: Call) -> bool:
    batch, heads, key_heads, queries, keys, _ = call.shape
    if 0 in call.shape or batch * key_heads * queries > _rows_in_time(call):
        return False
    if call.return_lse or (call.causal and call.mask is not None) or not call.q.dtype == call.k.dtype == call.v.dtype:
        return False
    if max(batch, heads) > _GRID_LIMIT or batch * heads * queries * call.v.shape[3] >= _INDEX_LIMIT:
        return False
    if call.mask is not None and max(_reach(call.mask), math.prod(call.mask.shape[:3]) * keys) >= _INDEX_LIMIT:
        return False
    return all(_aligned(tensor) for tensor in (call.q, call.k, call.v))


def _reach(tensor: Tensor) -> int:
    """The offset of a view's last element."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _aligned(tensor: Tensor) -> bool:
    """A head size that is no multiple of 8 is PyTorch's own business: it pads it, or takes its plain path."""
    *strides, last = tensor.stride()
    steps = [stride for size, stride in zip(tensor.shape, strides, strict=False) if size > 1]
    return last == 1 and (tensor.shape[3] % 8 != 0 or math.gcd(*steps) % 8 == tensor.data_ptr() % 16 == 0)


def _rows_in_time(call: Call) -> float:
    """Roughly how many queries of one slot (a key head of a batch entry) PyTorch attends in `_PIECE_SECONDS`."""
    _, heads, key_heads, _, keys, dim = call.shape
    return _PIECE_SECONDS * _operations_per_second(call.q.device, call.q.dtype) / (4 * heads // key_heads * keys * dim)


@functools.cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Apart from the planner's rates, since this path must work without the native module."""
    if device.type != "cuda":
        return 2e11
    card = torch.cuda.get_device_properties(device)
    per_clock = 2048 if card.major in (9, 10) else 1024 if (card.major, card.minor) == (8, 0) else 400
    return card.multi_processor_count * per_clock * 2e9 / (1 if dtype.itemsize == 2 else 8)


def _piece_size(call: Call) -> tuple[int, int]:
    """How many slots and how many queries a piece takes."""
    batch, heads, key_heads, queries, keys, dim = call.shape
    sharing, item = heads // key_heads, _common_dtype(call).itemsize
    row_bytes = 2 * sharing * dim * item
    if call.return_lse:
        row_bytes += 8 * sharing * keys
    elif call.causal or (call.mask is not None and call.mask.shape[2] > 1):
        row_bytes += (2 + item) * keys * (sharing if call.mask is not None and call.mask.shape[1] > 1 else 1)
    key_bytes = 2 * keys * dim * (item + 2 * call.return_lse)

    room = min(max(call.scratch_limit, key_bytes), _INDEX_LIMIT)
    rows = min(queries, max(int(min(_rows_in_time(call), room / row_bytes)), _FEWEST_ROWS))
    slots = min(_rows_in_time(call) / rows, room / (key_bytes + rows * row_bytes), _GRID_LIMIT / sharing)
    return max(1, min(int(slots), batch * key_heads)), math.ceil(queries / math.ceil(queries / rows))


def _in_pieces_that_fit(call: Call) -> Result:
    out = call.new_output()
    lse = call.new_lse() if call.return_lse else None
    if 0 in call.shape:
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    slots, rows = _piece_size(call)
    while True:
        try:
            _in_pieces(call, out, lse, slots, rows)
            return out, lse
        except torch.OutOfMemoryError:
            if slots == 1 and rows <= _FEWEST_ROWS:
                raise
            slots, rows = (slots // 2, rows) if slots > 1 else (1, rows // 2)


def _in_pieces(call: Call, out: Tensor, lse: Tensor | None, slots: int, rows: int) -> None:
    batch, heads, key_heads, queries, _, _ = call.shape
    sharing, dtype = heads // key_heads, _common_dtype(call)
    batch_step, head_step = max(1, slots // key_heads), min(slots, key_heads)

    def compact(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    pieces = itertools.product(range(0, batch, batch_step), range(0, key_heads, head_step), range(0, queries, rows))
    together = max(1, int(_rows_in_time(call) / (slots * rows)))  # So that a short call never waits for the GPU.
    for first_batch, first_head, first_row in paced(pieces, call.q.device, together):
        batches = slice(first_batch, first_batch + batch_step)
        if first_row == 0:
            k, v = (tensor[batches, first_head : first_head + head_step] for tensor in (call.k, call.v))
            k, v = compact(k), compact(v)  # In a step of its own, so that the last group's copies are gone.
        where = (
            batches,
            slice(first_head * sharing, (first_head + head_step) * sharing),
            slice(first_row, first_row + rows),
        )
        mask = None if call.mask is None else _part(call.mask, where)
        out[where], piece_lse = _piece(call, compact(call.q[where]), k, v, mask, first_row)
        if lse is not None and piece_lse is not None:
            lse[where] = piece_lse


def _part(mask: Tensor, where: tuple[slice, ...]) -> Tensor:
    sizes = mask.shape[: len(where)]
    return mask[tuple(part if size > 1 else slice(None) for part, size in zip(where, sizes, strict=True))].contiguous()
