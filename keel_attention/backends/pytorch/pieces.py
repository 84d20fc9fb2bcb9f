"""The guarded PyTorch path.

PyTorch's fused kernels index with 32 bits, want aligned rows, and fall to a quadratic-memory path on what they do not
take. So a call that is large, long or oddly laid out runs in pieces: a group of heads at a time, on compact copies if
the tensors cannot be read as they are.
"""

import enum
import functools
import itertools
import math
from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

from . import exact
from .arguments import Options
from .call import Call, Layout, Result, new_lse
from .pacing import paced

_DEFAULT_SCRATCH_LIMIT = 128 << 20
_INDEX_LIMIT = 1 << 31
_GRID_LIMIT = 1 << 15
_PIECE_SECONDS = 0.25
_FEWEST_ROWS = 16
_OLDEST_TESTED_CUDNN = 91900

_Piece = tuple[slice, slice, slice]  # Of the batch, the key heads and the queries.


class Fit(enum.Enum):
    """Whether PyTorch can be given a call's tensors as they are, in one short call."""

    WHOLE = enum.auto()
    WHOLE_ON_CUDNN = enum.auto()  # Its offsets pass 2^31, which only cuDNN takes.
    IN_PIECES = enum.auto()


def fit(call: Call, cudnn: bool) -> Fit:
    """`cudnn` is whether to count on the call running there."""
    if not (_is_short(call) and _is_plain(call)):
        return Fit.IN_PIECES
    if _has_small_offsets(call):
        return Fit.WHOLE
    possible = cudnn and call.device.type == "cuda" and call.mask is None
    on_hopper = possible and torch.cuda.get_device_capability(call.device) == (9, 0)  # Other cards get other engines.
    tested = on_hopper and (torch.backends.cudnn.version() or 0) >= _OLDEST_TESTED_CUDNN
    return Fit.WHOLE_ON_CUDNN if tested else Fit.IN_PIECES


def run(call: Call, fit: Fit, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor | None) -> Result:
    if fit is not Fit.IN_PIECES:
        try:
            whole = exact.attend(q, k, v, mask, call.options.scale, call.options.causal)
            return whole if out is None else out.copy_(whole), None
        except torch.OutOfMemoryError:
            pass
    if out is None:
        out = q.new_empty_strided(call.output.shape, call.output.strides)
    lse = new_lse(q) if call.options.return_lse else None
    if 0 in call.shape:
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    _in_pieces(call, q, k, v, mask, out, lse)
    return out, lse


def in_one_piece(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options) -> Result:
    """With no guards, for torch.compile to trace."""
    dtype = _common_dtype(q, k, v)
    out, lse = _attend_piece(q.to(dtype), k.to(dtype), v.to(dtype), mask, options, 0)
    return out.to(q.dtype), lse


def _attend_piece(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, first_row: int) -> Result:
    causal = options.causal
    if causal and (first_row or mask is not None or options.return_lse):
        if mask is not None and mask.shape[2] == 1:
            k, v = exact.without_hidden_keys(k, v, exact.visible(mask))
        mask, causal = exact.with_causality(mask, q, k, first_row), False
    out = exact.attend(q, k, v, mask, options.scale, causal)
    return out, exact.log_sum_exp(q, k, mask, options.scale) if options.return_lse else None


def _common_dtype(q: Tensor | Layout, k: Tensor | Layout, v: Tensor | Layout) -> torch.dtype:
    return torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)


def _is_short(call: Call) -> bool:
    """And small enough in what PyTorch would allocate and launch for it."""
    (batch, heads, key_heads, queries, keys, dim), mask, options = call.shape, call.mask, call.options
    if 0 in call.shape or batch * key_heads * queries > _rows_in_time(call):
        return False
    if options.return_lse or (options.causal and mask is not None):
        return False
    if max(batch, heads) > _GRID_LIMIT or math.prod(call.output.shape) >= _INDEX_LIMIT:
        return False
    if heads != key_heads and batch * heads * keys * dim >= _INDEX_LIMIT:  # k and v may be repeated.
        return False
    if mask is not None and max(mask.last_offset(), math.prod(mask.shape[:3]) * keys) >= _INDEX_LIMIT:
        return False
    return not _clears_keys(call) or batch * key_heads * _key_bytes(call) <= _scratch_limit(call)


def _is_plain(call: Call) -> bool:
    same_dtype = call.q.dtype == call.k.dtype == call.v.dtype
    return same_dtype and all(_rows_are_aligned(layout, call.aligned) for layout in (call.q, call.k, call.v))


def _has_small_offsets(call: Call) -> bool:
    return all(layout.last_offset() < _INDEX_LIMIT for layout in (call.q, call.k, call.v))


def _clears_keys(call: Call) -> bool:
    """Under a mask that is the same for every query, PyTorch gets copies of k and v without the hidden keys."""
    return call.mask is not None and call.mask.shape[2] == 1


def _key_bytes(call: Call) -> int:
    """Of a copy of one slot's k and v."""
    return call.shape[4] * (call.k.shape[3] + call.v.shape[3]) * _common_dtype(call.q, call.k, call.v).itemsize


def _rows_are_aligned(layout: Layout, first_is: bool) -> bool:
    """To 16 bytes. The kernels check the stride of an axis of size one too.

    Rows of an odd length are PyTorch's own business: it pads them, or takes its plain path.
    """
    *strides, last = layout.strides
    item = layout.dtype.itemsize
    return last == 1 and (layout.shape[3] * item % 16 != 0 or (first_is and math.gcd(*strides) * item % 16 == 0))


def _rows_in_time(call: Call) -> float:
    """Roughly how many queries of one slot (a key head of a batch entry) PyTorch attends in `_PIECE_SECONDS`."""
    _, heads, key_heads, _, keys, dim = call.shape
    return _PIECE_SECONDS * _operations_per_second(call.device, call.q.dtype) / (4 * heads // key_heads * keys * dim)


@functools.cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Apart from the planner's rates, since this path must work without the native module."""
    if device.type != "cuda":
        return 2e11
    card = torch.cuda.get_device_properties(device)
    per_clock = 2048 if card.major in (9, 10) else 1024 if (card.major, card.minor) == (8, 0) else 400
    return card.multi_processor_count * per_clock * 2e9 / (1 if dtype.itemsize == 2 else 8)


def _scratch_limit(call: Call) -> int:
    return _DEFAULT_SCRATCH_LIMIT if call.options.scratch_limit is None else call.options.scratch_limit


def _piece_size(call: Call, copied: bool) -> tuple[int, int]:
    """How many slots and how many queries a piece takes."""
    batch, heads, key_heads, queries, keys, dim = call.shape
    group_size, item = heads // key_heads, _common_dtype(call.q, call.k, call.v).itemsize
    row_bytes = (1 + copied) * group_size * dim * item
    if call.options.return_lse:
        row_bytes += 8 * group_size * keys
    elif call.options.causal or (call.mask is not None and call.mask.shape[2] > 1):
        row_bytes += (2 + item) * keys * (group_size if call.mask is not None and call.mask.shape[1] > 1 else 1)
    key_bytes = (copied + _clears_keys(call)) * _key_bytes(call) + 4 * keys * dim * call.options.return_lse

    room = min(max(_scratch_limit(call), key_bytes), _INDEX_LIMIT)
    rows = min(queries, max(int(min(_rows_in_time(call), room / row_bytes)), _FEWEST_ROWS))
    slots = min(_rows_in_time(call) / rows, room / (key_bytes + rows * row_bytes), _GRID_LIMIT / group_size)
    slots = min(slots, (_INDEX_LIMIT - 1) / (group_size * keys * dim))
    return max(1, min(int(slots), batch * key_heads)), math.ceil(queries / math.ceil(queries / rows))


def _cut(piece: _Piece, slots: int, rows: int) -> Iterator[_Piece]:
    heads = piece[1].stop - piece[1].start
    axes = [
        [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]
        for whole, step in zip(piece, (max(1, slots // heads), slots, rows), strict=True)
    ]
    return itertools.product(axes[0], axes[1], axes[2])


def _in_pieces(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, out: Tensor, lse: Tensor | None
) -> None:
    """When memory runs out, what is left is cut smaller. No piece is done twice, since `out` may be `q`."""
    batch, heads, key_heads, queries, _, _ = call.shape
    group_size, dtype = heads // key_heads, _common_dtype(q, k, v)
    copied = not (_is_plain(call) and _has_small_offsets(call))

    def compact(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True) if copied else tensor

    def work_through(left: deque[_Piece], together: int) -> None:
        held = None
        for batches, heads, rows in paced(list(left), call.device, together):
            if held != (batches, heads):
                held, keys, values = (batches, heads), k[batches, heads], v[batches, heads]
                keys, values = compact(keys), compact(values)  # A step later, so the last group's copies are gone.
            where = (batches, slice(heads.start * group_size, heads.stop * group_size), rows)
            part = None if mask is None else _part(mask, where)
            out[where], piece_lse = _attend_piece(compact(q[where]), keys, values, part, call.options, rows.start)
            if lse is not None and piece_lse is not None:
                lse[where] = piece_lse
            left.popleft()

    left = deque([(slice(0, batch), slice(0, key_heads), slice(0, queries))])
    slots, rows = _piece_size(call, copied)
    while left:
        left = deque(smaller for piece in left for smaller in _cut(piece, slots, rows))
        try:
            work_through(left, max(1, int(_rows_in_time(call) / (slots * rows))))  # A short call never waits.
        except torch.OutOfMemoryError:
            if slots == 1 and rows <= _FEWEST_ROWS:
                raise
            slots, rows = (slots // 2, rows) if slots > 1 else (1, rows // 2)


def _part(mask: Tensor, where: tuple[slice, ...]) -> Tensor:
    sizes = mask.shape[: len(where)]
    return mask[tuple(part if size > 1 else slice(None) for part, size in zip(where, sizes, strict=True))].contiguous()
