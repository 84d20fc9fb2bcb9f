"""Parts that treat each row alike. The host's own forward runs them, on a chunk of rows at a time."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import layers, pieces
from .calls import Call, Hollow, answering, map_tensors, tensors, until, with_tensors
from .part import Part, Stream, find, first_tensor, working_width
from .retry import retried


@dataclass(frozen=True)
class Rows(Part):
    hold: bool = True  # False if its layers do not all compute in the first argument's dtype.

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        with layers.held(first_tensor(call), *module.modules() if self.hold else ()):
            return self._joined(module, call, lambda piece: piece())

    def _joined(self, module: Module, call: Call, compute: Callable[[Call], Any]) -> Any:
        """A result holds rows if it follows the chunks' sizes, which a first chunk of one row makes differ."""
        x = first_tensor(call)
        first, *others = self.chunks(call, working_width(x, self.sees_pieces(module)), x.nbytes)
        sample = retried(compute, self.cut(call, slice(0, 1)))
        columns = [[tensor] for tensor in tensors(sample)]
        for rows in (slice(1, first.stop), *others):
            for column, tensor in zip(columns, tensors(retried(compute, self.cut(call, rows))), strict=True):
                column.append(tensor)
        joined = {}
        for place, column in enumerate(columns):
            if any(tensor.shape != column[0].shape for tensor in column):
                joined[place] = torch.cat(column, self.axis)
        return with_tensors(sample, joined)


@dataclass(frozen=True)
class RowsUpTo(Rows):
    """A method of the network's that treats each row alike only up to the last of some layers."""

    through: tuple[str, ...] = ()

    def sees_pieces(self, module: Module) -> Iterable[Module]:
        return find(module, *self.through)

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        last: Any = module.get_submodule(self.through[-1])
        joined = self._joined(module, call, lambda piece: (until(last, piece) or piece)())
        with answering(last, lambda *_args, **_kwargs: joined):
            return self.cut(call, slice(0, 1))()


class Deferred(Hollow):
    """A result that is computed only when it is used, so that a caller can keep it for free.

    One change of dtype stays deferred, and a run of rows is computed alone. Any other use computes it all.
    """

    compute: Callable[[range, torch.dtype], Tensor]
    is_cast = False

    @classmethod
    def of(cls, compute: Callable[[range, torch.dtype], Tensor], sample: Tensor, rows: int) -> "Deferred":
        deferred: Deferred = cls.like(sample, (rows, *sample.shape[1:]))
        deferred.compute = compute
        return deferred

    @classmethod
    def apply(cls, function: Any, args: Any, kwargs: Any) -> Any:
        if len(args) == 2 and isinstance(args[0], cls) and not kwargs:
            deferred, argument = args
            if function is Tensor.to and isinstance(argument, torch.dtype) and not deferred.is_cast:
                sample = torch.empty(0, *deferred.shape[1:], dtype=argument, device=deferred.device)
                cast = cls.of(deferred.compute, sample, len(deferred))
                cast.is_cast = True
                return cast
            if function is Tensor.__getitem__ and isinstance(argument, slice) and argument.step is None:
                return deferred.compute(range(len(deferred))[argument], deferred.dtype)
        args, kwargs = map_tensors(
            lambda x: x.compute(range(len(x)), x.dtype) if isinstance(x, cls) else x, (args, kwargs)
        )
        return function(*args, **kwargs)


@dataclass(frozen=True)
class DeferredRows(Part):
    """An embedding, whose results the model keeps long after it has copied or thinned them."""

    axis: int = 0

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        sample = self.cut(call, slice(0, 1))()
        results = tensors(sample)
        compute = functools.partial(self._compute, module, call, results)
        count = self.rows_of(call)
        deferred = {at: Deferred.of(functools.partial(compute, at), one, count) for at, one in enumerate(results)}
        return with_tensors(sample, dict(deferred))

    def _compute(
        self, module: Module, call: Call, samples: list[Tensor], place: int, rows: range, dtype: torch.dtype
    ) -> Tensor:
        like = samples[place]
        out = like.new_empty(len(rows), *like.shape[1:], dtype=dtype)
        with layers.held(like, *module.modules()):
            for chunk in pieces.row_chunks(len(rows), like.nbytes, out.nbytes // 8) if rows else ():
                out[chunk] = tensors(self.cut(call, slice(rows.start + chunk.start, rows.start + chunk.stop))())[place]
        return out
