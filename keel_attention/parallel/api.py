"""The parallel attention function."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..call.audit import open_audits
from .audit_entry import AuditedParallelCall
from .ranks import Ranks
from .share import check_agreement, checked
from .steps import Steps


@torch.compiler.disable
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: dist.ProcessGroup | None = None, **options: Any
) -> Tensor | tuple[Tensor, Tensor]:
    """This rank's rows of `keel_attention.attention` on all the ranks' rows, joined in the order of the ranks.

    Every rank of `group` calls it, with [batch, heads, its own rows, dim]. It takes the options of `attention`.
    `attn_mask` must be the same for every query, and covers either this rank's keys or all. `is_causal` and a
    `Sparse`'s `exact_rows` count the joined rows. `exchange_limit` bounds the exchange's buffers, in bytes.

    If the ranks disagree, all raise ValueError. If one fails, it raises its own error and the others `RankFailed`.
    """
    ranks = Ranks(group)
    # NCCL gathers objects on the current device. An index of -1 changes nothing.
    with torch.cuda.device(q.device if isinstance(q, Tensor) and q.is_cuda else -1):
        try:
            share = ranks.attempt(lambda: checked(q, k, v, **options))
            everyone = ranks.meet(share and share.terms)
            check_agreement(everyone)
            steps = ranks.attempt(Steps, ranks, share, everyone)
            ranks.meet(None)
            steps.run()
            figures = [part for parts in ranks.meet(ranks.attempt(steps.figures)) for part in parts]
        finally:
            ranks.raise_own_error()  # After a CUDA fault the collectives fail too, and must not hide it.
    for calls in open_audits.get() if figures else ():
        calls.append(AuditedParallelCall(steps.shape, figures))
    return steps.out if steps.lse is None else (steps.out, steps.lse)
