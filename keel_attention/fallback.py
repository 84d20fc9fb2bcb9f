"""The guarded PyTorch path.

PyTorch's fused kernels index with 32 bits, want aligned rows, and fall to a quadratic-memory path on what they do not
take. So a call that is large, long or oddly laid out runs in pieces: a group of heads at a time, on compact copies.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from . import exact
from .arguments import Call
from .pacing import paced

_INDEX_LIMIT = 1 << 31
_GRID_LIMIT = 1 << 15
_PIECE_SECONDS = 0.25
_FEWEST_ROWS = 16
_OLDEST_TESTED_CUDNN = 91900


def takes_whole(call: Call) -> bool:
    """Whether PyTorch can be given the tensors as they are, in one short call."""
    return _short_and_plain(call, reach=_INDEX_LIMIT)


def on_cudnn(call: Call) -> bool:
    """Whether a call that is only too far-flung for the other kernels would go to cuDNN, which has 64-bit offsets.

    That depends on PyTorch's settings of the moment, so it is asked each time.
    """
    if not call.q.is_cuda or call.mask is not None or not _short_and_plain(call, reach=math.inf):
        return False
    if (torch.backends.cudnn.version() or 0) < _OLDEST_TESTED_CUDNN:
        return False
    grouped = call.shape[1] != call.shape[2]
    choice = torch._fused_sdp_choice(call.q, call.k, call.v, is_causal=call.causal, enable_gqa=grouped)
    return choice == SDPBackend.CUDNN_ATTENTION.value


def run(call: Call, whole: bool) -> tuple[Tensor, Tensor | None]:
    """`whole` is what `takes_whole` gave."""
    if whole or on_cudnn(call):
        try:
            return exact.attend(call.q, call.k, call.v, call.mask, call.scale, call.causal), None
        except torch.OutOfMemoryError:
            pass
    if 0 in call.shape:
        return call.new_output().zero_(), call.new_lse().fill_(-math.inf) if call.return_lse else None

    budget = _piece_operations(call.q.device, call.q.dtype)
    out = call.new_output()
    lse = call.new_lse() if call.return_lse else None
    slots, rows = _piece_size(call, budget)
    while True:
        try:
            _in_pieces(call, out, lse, slots, rows, budget)
            return out, lse
        except torch.OutOfMemoryError:
            if slots == 1 and rows <= _FEWEST_ROWS:
                raise
            slots, rows = (slots // 2, rows) if slots > 1 else (1, rows // 2)


def in_one_piece(call: Call) -> tuple[Tensor, Tensor | None]:
    """With no guards, for torch.compile to trace."""
    q, k, v = (tensor.to(_common_dtype(call)) for tensor in (call.q, call.k, call.v))
    return _piece(call, q, k, v, call.mask, 0)


def _piece(
    call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, first_row: int
) -> tuple[Tensor, Tensor | None]:
    causal = call.causal
    if causal and (first_row or mask is not None or call.return_lse):
        mask, causal = exact.with_causality(mask, q, k, first_row), False
    out = exact.attend(q, k, v, mask, call.scale, causal).to(call.q.dtype)
    return out, exact.log_sum_exp(q, k, mask, call.scale) if call.return_lse else None


def _common_dtype(call: Call) -> torch.dtype:
    return torch.promote_types(torch.promote_types(call.q.dtype, call.k.dtype), call.v.dtype)


def _short_and_plain(call: Call, reach: float) -> bool:
    """`reach` is the limit on the offsets in Q, K and V."""
    batch, heads, _, queries, keys, _ = call.shape
    if 0 in call.shape or _operations(call) > _piece_operations(call.q.device, call.q.dtype):
        return False
    if call.return_lse or (call.causal and call.mask is not None) or not call.q.dtype == call.k.dtype == call.v.dtype:
        return False
    if max(batch, heads) > _GRID_LIMIT or batch * heads * queries * call.v.shape[3] >= _INDEX_LIMIT:
        return False
    if call.mask is not None and max(_reach(call.mask), math.prod(call.mask.shape[:3]) * keys) >= _INDEX_LIMIT:
        return False
    return all(_aligned(tensor) and _reach(tensor) < reach for tensor in (call.q, call.k, call.v))


def _reach(tensor: Tensor) -> int:
    """The offset of a view's last element."""
    return sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _aligned(tensor: Tensor) -> bool:
    """A head size that is no multiple of 8 is PyTorch's own business: it pads it, or takes its plain path."""
    *strides, last = tensor.stride()
    steps = [stride for size, stride in zip(tensor.shape, strides, strict=False) if size > 1]
    return last == 1 and (tensor.shape[3] % 8 != 0 or math.gcd(*steps) % 8 == tensor.data_ptr() % 16 == 0)


def _operations(call: Call) -> int:
    batch, heads, _, queries, keys, dim = call.shape
    return 4 * batch * heads * queries * keys * dim


@functools.cache
def _piece_operations(device: torch.device, dtype: torch.dtype) -> float:
    """Roughly what PyTorch does in `_PIECE_SECONDS` on this device."""
    if device.type != "cuda":
        return 2e11 * _PIECE_SECONDS
    card = torch.cuda.get_device_properties(device)
    per_clock = 2048 if card.major in (9, 10) else 1024 if (card.major, card.minor) == (8, 0) else 400
    return card.multi_processor_count * per_clock * 2e9 * _PIECE_SECONDS / (1 if dtype.itemsize == 2 else 8)


def _piece_size(call: Call, budget: float) -> tuple[int, int]:
    """How many slots (key heads of batch entries) and how many queries a piece takes."""
    batch, heads, key_heads, queries, keys, dim = call.shape
    sharing, item = heads // key_heads, _common_dtype(call).itemsize
    row_operations = 4 * sharing * keys * dim
    row_bytes = 2 * sharing * dim * item
    if call.return_lse:
        row_bytes += 8 * sharing * keys
    elif call.causal or (call.mask is not None and call.mask.shape[2] > 1):
        row_bytes += (2 + item) * keys * (sharing if call.mask is not None and call.mask.shape[1] > 1 else 1)
    key_bytes = 2 * keys * dim * (item + 2 * call.return_lse)

    room = min(max(call.scratch_limit, key_bytes), _INDEX_LIMIT)
    rows = min(queries, max(int(min(budget / row_operations, room / row_bytes)), _FEWEST_ROWS))
    slots = min(budget / (rows * row_operations), room / (key_bytes + rows * row_bytes), _GRID_LIMIT / sharing)
    return max(1, min(int(slots), batch * key_heads)), math.ceil(queries / math.ceil(queries / rows))


def _in_pieces(call: Call, out: Tensor, lse: Tensor | None, slots: int, rows: int, budget: float) -> None:
    """Small pieces are paced in runs, so that a short call never waits for the GPU."""
    _, heads, key_heads, _, keys, dim = call.shape
    together = max(1, int(budget / (4 * slots * (heads // key_heads) * rows * keys * dim)))
    pace = paced(itertools.count(), call.q.device)
    for index, _ in enumerate(_pieces(call, out, lse, slots, rows)):
        if index % together == 0:
            next(pace)


def _pieces(call: Call, out: Tensor, lse: Tensor | None, slots: int, rows: int) -> Iterator[None]:
    """Yields before each piece."""
    batch, heads, key_heads, queries, _, _ = call.shape
    sharing, dtype = heads // key_heads, _common_dtype(call)
    batch_step, head_step = max(1, slots // key_heads), min(slots, key_heads)

    def compact(tensor: Tensor) -> Tensor:
        return tensor.to(dtype, memory_format=torch.contiguous_format, copy=True)

    for first_batch, first_head in itertools.product(range(0, batch, batch_step), range(0, key_heads, head_step)):
        batches = slice(first_batch, first_batch + batch_step)
        k, v = (compact(tensor[batches, first_head : first_head + head_step]) for tensor in (call.k, call.v))
        for first_row in range(0, queries, rows):
            yield
            where = (
                batches,
                slice(first_head * sharing, (first_head + head_step) * sharing),
                slice(first_row, first_row + rows),
            )
            mask = call.mask
            if mask is not None:
                mask = mask[
                    tuple(part if size > 1 else slice(None) for part, size in zip(where, mask.shape, strict=False))
                ].contiguous()
            out[where], piece_lse = _piece(call, compact(call.q[where]), k, v, mask, first_row)
            if lse is not None and piece_lse is not None:
                lse[where] = piece_lse
        del k, v
