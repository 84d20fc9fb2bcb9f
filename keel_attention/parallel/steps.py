"""One rank's work in a call on which the ranks agree."""

from torch import Tensor

from ..call import dispatch
from ..call.audit import AuditedCall, open_audits
from ..call.cancelling import paced
from ..call.layouts import Shape, new_lse, output_layout
from . import schedule
from .audit_entry import GroupFigures
from .exchange import Exchange
from .ranks import Ranks
from .share import Share, Terms


class Steps:
    """In each step a rank attends to one group of heads, while the next arrives and the last one's output leaves."""

    def __init__(self, ranks: Ranks, share: Share, everyone: list[Terms]) -> None:
        """Allocates, and starts no collective."""
        q, k, v, mask = share.q, share.k, share.v, share.own_mask(everyone, ranks.rank)
        queries, keys = [terms.queries for terms in everyone], [terms.keys for terms in everyone]
        self.shape = Shape(q.shape[0], q.shape[1], k.shape[1], sum(queries), sum(keys), q.shape[3])
        self.out = q.new_empty_strided(*output_layout(q, v)[:2]) if share.out is None else share.out
        self.lse = new_lse(q) if share.options.return_lse else None
        self._ranks, self._options, self._sparse = ranks, share.options, share.sparse
        self._audited: list[AuditedCall] | None = [] if any(terms.audits for terms in everyone) else None

        # Every tensor as [batch, heads, rows, dim].
        results = [self.out] if self.lse is None else [self.out, self.lse[..., None]]
        masks = [] if mask is None else [mask.mT]
        key_head_bytes = _buffer_bytes([q, *results], queries, k) + _buffer_bytes([k, v, *masks], keys, k)
        most = min(terms.exchange_limit for terms in everyone) // max(key_head_bytes, 1)
        steps = schedule.deal(q.shape[1], k.shape[1], ranks.size, max(1, min(most, k.shape[1])))
        heads = [[group.heads for group in step] for step in steps]
        key_heads = [[group.key_heads for group in step] for step in steps]
        self._own_heads = [step[ranks.rank] for step in heads]
        self._inputs = [Exchange(ranks, q, queries, heads), *(Exchange(ranks, x, keys, key_heads) for x in (k, v))]
        for x in masks:
            only_head = [[range(min(len(group), 1)) for group in step] for step in heads]
            self._inputs.append(Exchange(ranks, x, keys, only_head if x.shape[1] == 1 else heads))
        self._results = [Exchange(ranks, x, queries, heads) for x in results]

    def run(self) -> None:
        """`out` may be `q`, since a head's output comes back only after its queries have left."""
        steps = range(len(self._own_heads))
        pace = paced(steps, self.out.device)
        for exchange in self._inputs if steps else ():
            exchange.start_gathering_rows(0)
        for step in steps:
            self._ranks.attempt(next, pace)
            for exchange in self._inputs:
                exchange.wait()
                if step + 1 in steps:  # Before attention is on the stream, or the exchange would wait for it.
                    exchange.start_gathering_rows(step + 1)
            if self._own_heads[step]:
                self._ranks.attempt(self._attend, step)
            for exchange in self._results:
                if step > 0:
                    exchange.finish_returning_rows(step - 1)
                exchange.start_returning_rows(step)
        for exchange in self._results if steps else ():
            exchange.finish_returning_rows(steps[-1])

    def figures(self) -> list[GroupFigures]:
        """Of this rank's groups, if any rank audits. It waits for the GPU."""
        if self._audited is None:
            return []
        return [GroupFigures.of(*pair) for pair in zip(filter(None, self._own_heads), self._audited, strict=True)]

    def _attend(self, step: int) -> None:
        q, k, v, *mask = (exchange.whole(step) for exchange in self._inputs)
        out, *lse = (exchange.whole(step) for exchange in self._results)
        token = open_audits.set(() if self._audited is None else (self._audited,))
        try:
            key_mask = mask[0].mT.contiguous() if mask else None
            _, group_lse = dispatch.run(q, k, v, key_mask, out, self._options, self._sparse)
        finally:
            open_audits.reset(token)
        if group_lse is not None:
            lse[0].copy_(group_lse[..., None])


def _buffer_bytes(tensors: list[Tensor], rows: list[int], k: Tensor) -> int:
    """What the exchanges of `tensors` hold for each key head in a group, on the rank with the most rows."""
    row_bytes = sum(-(-x.shape[1] // max(k.shape[1], 1)) * x.shape[0] * x.shape[3] * x.itemsize for x in tensors)
    return row_bytes * (2 * sum(rows) + len(rows) * max(rows))
