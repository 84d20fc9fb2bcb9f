"""One rank's share of a call: checked there, and then against the other ranks'."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import arguments, forms
from ..call.audit import open_audits
from ..call.options import Options, checked_bytes, checked_options
from ..call.sparsity import Sparse
from ..errors import Unsupported


class Terms(NamedTuple):
    """What a rank tells the others before any rows move."""

    common: dict[str, object]  # Must be the same on every rank.
    queries: int
    keys: int
    mask_shape: tuple[int, ...]  # Its batch and heads, each 1 where it broadcasts.
    exchange_limit: int
    audits: bool


@dataclass(frozen=True)
class Share:
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    out: Tensor | None
    options: Options
    sparse: Sparse | None
    terms: Terms

    def own_mask(self, everyone: list[Terms], rank: int) -> Tensor | None:
        """[batch or 1, heads or 1, 1, this rank's keys], from a mask of those keys or of all."""
        if self.mask is None:
            return None
        mask, keys = self.mask, [terms.keys for terms in everyone]
        if mask.shape[3] == sum(keys):
            mask = mask.narrow(3, sum(keys[:rank]), keys[rank])
        elif mask.shape[3] not in (1, keys[rank]):
            raise ValueError(
                f"attn_mask must cover this rank's {keys[rank]} keys or all {sum(keys)}, not {mask.shape[3]}"
            )
        batch, heads = torch.broadcast_shapes(*(terms.mask_shape for terms in everyone))
        return mask.expand(batch, heads, 1, keys[rank])


def checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
    kernel: str | None = None,
    scratch_limit: int | None = None,
    out: Tensor | None = None,
    sparse: Sparse | None = None,
    exchange_limit: int = 512 << 20,
    **unknown: Any,
) -> Share:
    if unknown:
        raise TypeError(f"parallel.attention has no option {', '.join(unknown)}")
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        arguments.check_tensor(name, tensor, q)
    q, k, v = forms.autocast(q, k, v)
    if not forms.is_standard(q, k, v, None):
        raise ValueError(
            "q, k and v must be [batch, heads, rows, dim] with one batch, and k and v must have the same heads, "
            f"but they are {[list(tensor.shape) for tensor in (q, k, v)]}"
        )
    arguments.checked(q, k, v, None)
    options = checked_options(Options(scale, is_causal, return_lse, scratch_limit, backend, kernel), sparse)
    mask = None if attn_mask is None else _checked_key_mask(attn_mask, q)
    if arguments.needs_gradients(q, k, v, mask):
        raise Unsupported("the inputs need gradients, and parallel attention has no backward pass")
    if out is not None:
        arguments.check_out(out, q, k, v, mask)
        arguments.check_out_memory(out, q, k, v, mask)
    common = {
        "the batch": q.shape[0],
        "the heads of q and k": (q.shape[1], k.shape[1]),
        "the head sizes of q and v": (q.shape[3], v.shape[3]),
        "the dtypes of q, k and v": (q.dtype, k.dtype, v.dtype),
        "the kind of device": q.device.type,
        "attn_mask's dtype": None if mask is None else mask.dtype,
        "scale": options.scale_for(q.shape[3]),
        "is_causal": is_causal,
        "return_lse": return_lse,
        "backend": backend,
        "sparse": sparse,
    }
    mask_shape = () if mask is None else tuple(mask.shape[:2])
    limit, audits = checked_bytes("exchange_limit", exchange_limit), bool(open_audits.get())
    return Share(q, k, v, mask, out, options, sparse, Terms(common, q.shape[2], k.shape[2], mask_shape, limit, audits))


def check_agreement(everyone: list[Terms]) -> None:
    for name, first in everyone[0].common.items():
        for rank, terms in enumerate(everyone):
            if terms.common[name] != first:
                raise ValueError(
                    f"the ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {terms.common[name]}"
                )


def _checked_key_mask(mask: Tensor, q: Tensor) -> Tensor:
    """Its length can be checked only when the other ranks' keys are known."""
    queries, keys = (1, 1, *getattr(mask, "shape", ()))[-2:]
    checked = arguments.checked_mask(mask, q, (*q.shape[:2], queries, keys))
    if checked.shape[2] != 1 or forms.is_causal_bias(mask):
        raise ValueError(
            f"attn_mask must be the same for every query, as [batch, heads, 1, keys], not {list(mask.shape)}"
        )
    return checked.expand(-1, -1, -1, keys)
