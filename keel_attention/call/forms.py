"""The other forms of input that `scaled_dot_product_attention` takes, brought to the one that the paths share.

That one is [batch, heads, rows, dim], with one batch, the same heads in k and v, and a mask that holds its entries.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from . import arguments
from .layouts import Result
from .options import Options
from .sparsity import BlockMask, Sparsity

Run = Callable[[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Options, Sparsity | None], Result]


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    kind = q.device.type
    if _is_any_autocast_enabled() and kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    dtype = autocast_dtype(q)
    q = q.to(_cast(q.dtype, dtype))
    k = k.to(_cast(k.dtype, dtype))
    return [q, k, v.to(_cast(v.dtype, dtype))]


def is_standard(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """Raises TypeError or ValueError for what is not a tensor to attend over."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        arguments.check_tensor(name, tensor, q)
    if not q.ndim == k.ndim == v.ndim == 4 or not q.shape[0] == k.shape[0] == v.shape[0] or is_causal_bias(mask):
        return False
    heads, kv_heads = _heads(q, k, v, mask)
    dtype = autocast_dtype(q)
    cast = all(_cast(tensor.dtype, dtype) == tensor.dtype for tensor in (q, k, v))
    return cast and heads == q.shape[1] and kv_heads == k.shape[1] == v.shape[1]


def run_standard(
    run: Run,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    out: Tensor | None,
    options: Options,
    sparse: Sparsity | None,
) -> Result:
    """`run` on the standard form of a call, with the results in the shape of the call's own."""
    if is_causal_bias(mask):
        mask, options = _without_causal_bias(mask, q, k, options)
    rank = max(q.ndim, k.ndim, v.ndim)
    if isinstance(sparse, BlockMask) and rank != 4:
        raise ValueError(f"a BlockMask needs tensors of [batch, heads, rows, dim], but q is {list(q.shape)}")
    q, k, v = (_with_rank(tensor, max(rank, 4)) for tensor in autocast(q, k, v))
    batch, (heads, kv_heads) = _batch(q, k, v), _heads(q, k, v, mask)
    shape = (*batch, heads, q.shape[-2], v.shape[-1])[-rank:]
    if mask is not None:
        mask = _with_rank(arguments.checked_mask(mask, q, (*shape[:-1], k.shape[-2])), q.ndim)
        mask = _folded(mask, batch if math.prod(mask.shape[:-3]) != 1 else ())
    q = _folded(with_heads(q, heads), batch)
    k = _folded(with_heads(k, kv_heads), batch)
    v = _folded(with_heads(v, kv_heads), batch)
    target = None if out is None else _folded_out(out, q, shape, v)
    if rank == 3 and heads == kv_heads:  # As a batch of single heads, so that the output is contiguous.
        q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        mask, target = (None if tensor is None else tensor.transpose(0, 1) for tensor in (mask, target))
    result, lse = run(q, k, v, mask, target, options, sparse)
    return result.reshape(shape) if out is None else out, None if lse is None else lse.reshape(shape[:-1])


def _cast(dtype: torch.dtype, wanted: torch.dtype | None) -> torch.dtype:
    return dtype if wanted is None or dtype == torch.float64 else wanted


def is_causal_bias(mask: object) -> bool:
    """It is a Tensor whose storage is never filled. Importing its class would import the compiler."""
    return mask is not None and type(mask) is not Tensor and hasattr(mask, "seq_len_kv")


def _without_causal_bias(bias: Any, q: Tensor, k: Tensor, options: Options) -> tuple[Tensor | None, Options]:
    queries, keys = q.shape[-2], k.shape[-2]
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, not {queries} and {keys}"
        )
    if bias.variant.name == "UPPER_LEFT" or queries == keys:
        return None, options._replace(causal=True)
    return torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril_(keys - queries), options


def _batch(q: Tensor, k: Tensor, v: Tensor) -> tuple[int, ...]:
    batch = []
    for sizes in zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True):
        larger = [size for size in sizes if size != 1]
        if any(size != larger[0] for size in larger):
            raise ValueError(
                f"the batches of q, k and v must broadcast, but they are {[list(x.shape) for x in (q, k, v)]}"
            )
        batch.append(larger[0] if larger else 1)
    return tuple(batch)


def _heads(q: Tensor, k: Tensor, v: Tensor, mask: object) -> tuple[int, int]:
    """Of q, and of k and v, in the standard form."""
    heads, of_k, of_v = q.shape[-3], k.shape[-3], v.shape[-3]
    if heads == 1:
        heads = of_v if of_k == 1 else of_k
    for name, count in (("k", of_k), ("v", of_v)):
        if count != heads and (count == 0 or heads % count):
            raise ValueError(f"q's {heads} heads must be a multiple of {name}'s {count}")
    # Hidden keys may hold anything, so heads that hide different ones cannot have one packed copy of them.
    by_head = isinstance(mask, Tensor) and mask.ndim > 2 and mask.shape[-3] > 1 and mask.stride(-3) != 0
    own_keys = by_head and isinstance(mask, Tensor) and (mask.shape[-2] == 1 or mask.stride(-2) == 0)
    return heads, heads if of_k != of_v or own_keys else of_k


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)]


def with_heads(tensor: Tensor, heads: int) -> Tensor:
    """A view of a single head, and otherwise a copy with each head repeated."""
    if tensor.shape[-3] in (1, heads):
        return tensor.expand(*tensor.shape[:-3], heads, *tensor.shape[-2:])
    return tensor.repeat_interleave(heads // tensor.shape[-3], -3)


def _folded(tensor: Tensor, batch: tuple[int, ...]) -> Tensor:
    """With one axis for the batch: a view if the strides allow. An empty `batch` is the tensor's own."""
    return (tensor.expand(*batch, -1, -1, -1) if batch else tensor).flatten(0, -4)


def _folded_out(out: Tensor, q: Tensor, shape: tuple[int, ...], v: Tensor) -> Tensor:
    arguments.check_tensor("out", out, q)
    if out.shape != shape:
        raise ValueError(f"out must be {list(shape)}, not {list(out.shape)}")
    try:
        return out.view(*q.shape[:3], v.shape[3])
    except RuntimeError:
        raise ValueError(f"out's batch axes must merge into one, but its strides are {out.stride()}") from None
