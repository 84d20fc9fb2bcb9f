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

from ... import native
from ...call.cancelling import paced
from ...call.layouts import Call, Layout, Result, new_lse
from ...call.options import Options
from ...call.sparsity import BlockMask
from ...errors import Unsupported, may_retry
from . import masks, sdpa

_DEFAULT_SCRATCH_LIMIT = 128 << 20
_INDEX_LIMIT = 1 << 31
_GRID_LIMIT = 1 << 15
_PIECE_SECONDS = 0.25
_FEWEST_ROWS = 16
_SCORE_BYTES = 16  # Without a fused kernel, PyTorch holds each score in up to four tensors of float32.
_OLDEST_TESTED_CUDNN = 91900

_Piece = tuple[slice, slice, slice]  # Of the batch, the KV heads and the queries.


class Strategy(enum.Enum):
    """Whether PyTorch can be given a call's tensors as they are, in one short call."""

    WHOLE = enum.auto()
    WHOLE_IF_FUSED = enum.auto()  # Its scores would not fit the scratch limit.
    WHOLE_ON_CUDNN = enum.auto()  # Its offsets pass 2^31, which only cuDNN takes.
    IN_PIECES = enum.auto()


def choose_strategy(call: Call, cudnn: bool) -> Strategy:
    """`cudnn` is whether to count on the call running there."""
    if not (_is_short(call) and _is_plain(call)):
        return Strategy.IN_PIECES
    if _has_small_offsets(call):
        return Strategy.WHOLE_IF_FUSED if _has_many_scores(call) else Strategy.WHOLE
    possible = cudnn and call.device.type == "cuda" and call.mask is None
    on_hopper = possible and torch.cuda.get_device_capability(call.device) == (9, 0)  # Other cards get other engines.
    tested = on_hopper and (torch.backends.cudnn.version() or 0) >= _OLDEST_TESTED_CUDNN
    return Strategy.WHOLE_ON_CUDNN if tested else Strategy.IN_PIECES


def run(
    call: Call,
    strategy: Strategy,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    blocks: BlockMask | None,
) -> Result:
    unfused = strategy is not Strategy.WHOLE and _has_many_scores(call) and not _is_fused(call)
    if strategy is not Strategy.IN_PIECES and not unfused:
        try:
            whole = masks.attend(q, k, v, mask, call.scale, call.options.causal)
            return whole if out is None else out.copy_(whole), None
        except RuntimeError as error:
            if not may_retry(error):
                raise
    if out is None:
        out = q.new_empty_strided(call.output.shape, call.output.strides)
    lse = new_lse(q) if call.options.return_lse else None
    if 0 in call.shape:
        return out.zero_(), None if lse is None else lse.fill_(-math.inf)
    _in_pieces(call, unfused, q, k, v, mask, blocks, out, lse)
    return out, lse


def in_one_piece(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: Options, blocks: BlockMask | None
) -> Result:
    """With no guards, for torch.compile to trace."""
    dtype = _common_dtype(q, k, v)
    out, lse = _attend_piece(q.to(dtype), k.to(dtype), v.to(dtype), mask, blocks, options, 0)
    return out.to(q.dtype), lse


def _attend_piece(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, blocks: BlockMask | None, options: Options, first_row: int
) -> Result:
    causal, scale = options.causal, options.scale_for(q.shape[3])
    if blocks is not None or (causal and (first_row or mask is not None or options.return_lse)):
        if mask is not None and mask.shape[2] == 1:
            k, v = masks.without_hidden_keys(k, v, masks.visible(mask))
        if causal:
            mask, causal = masks.within(mask, masks.earlier_keys(q, k, first_row)), False
        if blocks is not None:
            mask = masks.within(mask, masks.kept_keys(blocks, q, k, first_row))
    out = masks.attend(q, k, v, mask, scale, causal)
    return out, masks.log_sum_exp(q, k, mask, scale) if options.return_lse else None


def _common_dtype(q: Tensor | Layout, k: Tensor | Layout, v: Tensor | Layout) -> torch.dtype:
    return torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)


def _is_short(call: Call) -> bool:
    """And small enough in what PyTorch would allocate and launch for it."""
    (batch, heads, kv_heads, queries, keys, dim), mask, options = call.shape, call.mask, call.options
    if 0 in call.shape or batch * kv_heads * queries > _rows_in_time(call):
        return False
    if options.return_lse or call.block_size or (options.causal and mask is not None):
        return False
    if max(batch, heads) > _GRID_LIMIT or math.prod(call.output.shape) >= _INDEX_LIMIT:
        return False
    if heads != kv_heads and batch * heads * keys * dim >= _INDEX_LIMIT:  # k and v may be repeated.
        return False
    if mask is not None and max(mask.last_offset(), math.prod(mask.shape[:3]) * keys) >= _INDEX_LIMIT:
        return False
    return not _clears_keys(call) or batch * kv_heads * _key_bytes(call) <= _scratch_limit(call)


def _is_plain(call: Call) -> bool:
    same_dtype = call.q.dtype == call.k.dtype == call.v.dtype
    return same_dtype and all(_rows_are_aligned(layout, call.aligned) for layout in (call.q, call.k, call.v))


def _has_small_offsets(call: Call) -> bool:
    return all(layout.last_offset() < _INDEX_LIMIT for layout in (call.q, call.k, call.v))


def _has_many_scores(call: Call) -> bool:
    batch, heads, _, queries, keys, _ = call.shape
    return _SCORE_BYTES * batch * heads * queries * keys > _scratch_limit(call)


def _is_fused(call: Call) -> bool:
    """Not for bfloat16 on an RTX 20 card, for one. It also depends on PyTorch's settings of the moment."""
    dtype, masked = _common_dtype(call.q, call.k, call.v), call.mask is not None or call.block_size > 0
    return sdpa.has_fused_kernel(call.device, dtype, call.q.shape[3], call.v.shape[3], masked)


def _clears_keys(call: Call) -> bool:
    """Under a mask that is the same for every query, PyTorch gets copies of k and v without the hidden keys."""
    return call.mask is not None and call.mask.shape[2] == 1


def _key_bytes(call: Call) -> int:
    """Of a copy of one KV head's k and v."""
    return call.shape.keys * (call.k.shape[3] + call.v.shape[3]) * _common_dtype(call.q, call.k, call.v).itemsize


def _rows_are_aligned(layout: Layout, first_is: bool) -> bool:
    """To 16 bytes. The kernels check the stride of an axis of size one too.

    Rows of an odd length are PyTorch's own business: it pads them, or takes its plain path.
    """
    *strides, last = layout.strides
    item = layout.dtype.itemsize
    return last == 1 and (layout.shape[3] * item % 16 != 0 or (first_is and math.gcd(*strides) * item % 16 == 0))


def _rows_in_time(call: Call) -> float:
    """Roughly how many queries of one KV head PyTorch attends in `_PIECE_SECONDS`."""
    _, heads, kv_heads, _, keys, dim = call.shape
    return _PIECE_SECONDS * _operations_per_second(call.device, call.q.dtype) / (4 * heads // kv_heads * keys * dim)


@functools.cache
def _operations_per_second(device: torch.device, dtype: torch.dtype) -> float:
    if device.type != "cuda":
        return 2e11
    try:
        peak: float = native.card(device.index).float16_operations_per_second
    except Unsupported:  # This path also serves cards and installs that have no kernels.
        peak = torch.cuda.get_device_properties(device).multi_processor_count * 1e12
    return 0.6 * peak / (1 if dtype.itemsize == 2 else 8)


def _scratch_limit(call: Call) -> int:
    return _DEFAULT_SCRATCH_LIMIT if call.options.scratch_limit is None else call.options.scratch_limit


def _piece_size(call: Call, copied: bool, unfused: bool) -> tuple[int, int]:
    """How many KV heads, over the batch, and how many queries a piece takes."""
    batch, heads, kv_heads, queries, keys, dim = call.shape
    gqa_ratio, item = heads // kv_heads, _common_dtype(call.q, call.k, call.v).itemsize
    row_bytes = (1 + copied) * gqa_ratio * dim * item
    if call.options.return_lse:
        row_bytes += 8 * gqa_ratio * keys
    elif call.options.causal or (call.mask is not None and call.mask.shape[2] > 1):
        row_bytes += (2 + item) * keys * (gqa_ratio if call.mask is not None and call.mask.shape[1] > 1 else 1)
    if call.block_size:  # As booleans, joined to a mask of float32, and as PyTorch's biases.
        row_bytes += (2 + item + (0 if call.mask is None else 8)) * gqa_ratio * keys
    key_bytes = (copied + _clears_keys(call)) * _key_bytes(call) + 4 * keys * dim * call.options.return_lse
    if unfused:
        row_bytes += _SCORE_BYTES * gqa_ratio * keys
        key_bytes += 12 * gqa_ratio * keys * dim  # k, k times the scale, and v, in float32.

    room = min(max(_scratch_limit(call), key_bytes), _INDEX_LIMIT)
    rows = min(queries, max(int(min(_rows_in_time(call), room / row_bytes)), _FEWEST_ROWS))
    group = min(_rows_in_time(call) / rows, room / (key_bytes + rows * row_bytes), _GRID_LIMIT / gqa_ratio)
    group = min(group, (_INDEX_LIMIT - 1) / (gqa_ratio * keys * dim))
    return max(1, min(int(group), batch * kv_heads)), math.ceil(queries / math.ceil(queries / rows))


def _cut(piece: _Piece, group: int, rows: int) -> Iterator[_Piece]:
    heads = piece[1].stop - piece[1].start
    axes = [
        [slice(start, min(start + step, whole.stop)) for start in range(whole.start, whole.stop, step)]
        for whole, step in zip(piece, (max(1, group // heads), group, rows), strict=True)
    ]
    return itertools.product(axes[0], axes[1], axes[2])


def _in_pieces(
    call: Call,
    unfused: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    blocks: BlockMask | None,
    out: Tensor,
    lse: Tensor | None,
) -> None:
    """When memory runs out, what is left is cut smaller. No piece is done twice, since `out` may be `q`."""
    batch, heads, kv_heads, queries, _, _ = call.shape
    gqa_ratio, dtype = heads // kv_heads, _common_dtype(q, k, v)
    copied = not (_is_plain(call) and _has_small_offsets(call))

    def compact(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True) if copied else tensor

    def work_through(left: deque[_Piece], together: int) -> None:
        held = None
        for batches, heads, rows in paced(list(left), call.device, together):
            if held != (batches, heads):
                held, keys, values = (batches, heads), k[batches, heads], v[batches, heads]
                keys = compact(keys)  # A step later, so the last group's copies are gone.
                values = compact(values)
            where = (batches, slice(heads.start * gqa_ratio, heads.stop * gqa_ratio), rows)
            part = None if mask is None else _part(mask, where).contiguous()
            kept = blocks and BlockMask(_part(blocks.keep, where[:2]), blocks.size)
            out[where], piece_lse = _attend_piece(compact(q[where]), keys, values, part, kept, call.options, rows.start)
            if lse is not None and piece_lse is not None:
                lse[where] = piece_lse
            left.popleft()

    left = deque([(slice(0, batch), slice(0, kv_heads), slice(0, queries))])
    group, rows = _piece_size(call, copied, unfused)
    while left:
        left = deque(smaller for piece in left for smaller in _cut(piece, group, rows))
        try:
            work_through(left, max(1, int(_rows_in_time(call) / (group * rows))))  # A short call never waits.
        except RuntimeError as error:
            if (group == 1 and rows <= _FEWEST_ROWS) or not may_retry(error):
                raise
            group, rows = (group // 2, rows) if group > 1 else (1, rows // 2)


def _part(mask: Tensor, where: tuple[slice, ...]) -> Tensor:
    sizes = mask.shape[: len(where)]
    return mask[tuple(part if size > 1 else slice(None) for part, size in zip(where, sizes, strict=True))]
