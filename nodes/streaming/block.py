"""A transformer block, which treats each row alike except in its self-attention.

The host's own forward runs on chunks of rows, twice over. Stopped where it calls the attention, it gives that its
input. Then, with the attention's results as the answer to that call, it gives the block's output.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import layers
from .calls import FIRST, Call, Hollow, answering, remembering, swapped, tensors, until, with_tensors
from .heads import Heads, Input
from .part import Part, Stream, find, first_tensor, working_width
from .retry import retried, synchronise

Outputs = Callable[[list[slice]], Iterator[Callable[[], Tensor]]]
Reach = Callable[[slice], Tensor]  # Gives the attention's input for some rows, by the host's own steps.


@dataclass(frozen=True)
class Block(Part):
    parts: tuple[Part, ...] = ()  # The first is the self-attention.
    norm: str = ""  # The one before the attention, if it is a module.
    once: tuple[str, ...] = ()  # Modules that see no rows, and so give every chunk the same result.
    brought: str = ""  # The argument in which another node may bring its own attention.
    gathers: str = ""  # A module by which another stream attends to all the rows, as its `context`.
    faster_input: Callable[[Any, Call, Reach], Input] | None = None  # For bfloat16. It may round differently.

    @property
    def attention(self) -> Heads:
        assert isinstance(self.parts[0], Heads)
        return self.parts[0]

    def inside(self) -> tuple[Part, ...]:
        return self.parts

    def sees_pieces(self, module: Module) -> Iterable[Module]:
        return _modules_without(module, find(module, self.attention.path))

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        synchronise(first_tensor(call))
        with ExitStack() as stack:
            for constant in find(module, *self.once):
                stack.enter_context(remembering(constant))
            work = _Passes(self, stream, module, call)
            if (attention_call := work.attention_call()) is not None:
                return work.finish(*work.attend(attention_call))
        return call()  # An option has turned the video's layers off.


def _modules_without(owner: Module, others: list[Module]) -> list[Module]:
    left_out = {owner, *(inner for other in others for inner in other.modules())}
    return [module for module in owner.modules() if module not in left_out]


def _with_all_rows(inner: Call, piece: Call, whole: Call) -> Call:
    """A call that the block made on a piece, with the block's whole arguments where it handed on cut ones."""
    uncut = {id(cut): value for (_, cut), (_, value) in zip(piece.items(), whole.items(), strict=True)}
    uncut.pop(id(None), None)
    return inner.map(lambda _name, value: uncut.get(id(value), value))


def _on_copies(piece: Call, rows: bool, other_streams: bool) -> Call:
    """A block may change its first argument in place."""
    given = piece.get(FIRST)
    copies = {}
    for place, tensor in enumerate(tensors(given)):
        if other_streams if place else rows:
            copies[place] = tensor.clone()
    return piece.given(FIRST, with_tensors(given, copies))


class _Passes:
    """One call's way through the block."""

    def __init__(self, part: Block, stream: Stream, block: Module, call: Call) -> None:
        self._part, self._stream, self._block, self._call = part, stream, block, call
        self._x, self._attention = first_tensor(call), block.get_submodule(part.attention.path)
        self._norms = find(block, part.norm) if part.norm else []
        self._spare: list[Tensor] = []  # A tensor like the stream, whose rows are free once the block has read them.
        self._gathered: Tensor | None = None
        self._output_layers: list[Module] = []  # The attention's, if it has left its output projection to the chunks.

    def _skip_norm(self, stack: ExitStack) -> None:
        for norm in self._norms:
            stack.enter_context(answering(norm, lambda x: Hollow.like(x, x.shape)))

    def attention_call(self) -> Call | None:
        """The call that the whole block would make, but for its input."""
        piece = _on_copies(self._part.cut(self._call, slice(0, 2)), rows=True, other_streams=True)
        with ExitStack() as stack:
            self._skip_norm(stack)
            reached = until(self._attention, piece)
        if reached is None:
            return None
        return _with_all_rows(reached, piece, self._call).given(FIRST, Hollow.like(self._x, self._x.shape))

    def _reach(self, rows: slice) -> Tensor:
        reached = until(self._attention, self._part.cut(self._call, rows))
        assert reached is not None
        return first_tensor(reached)

    def attend(self, call: Call) -> tuple[Outputs, int]:
        """Gives the attention's outputs, and the room that they leave."""
        part, x, heads = self._part, self._x, self._part.attention
        inputs: Input = lambda rows, _boost: (self._reach(rows), 1)  # noqa: E731
        if part.faster_input and (x.dtype == torch.bfloat16 or self._stream.is_trial):
            inputs = part.faster_input(self._block, self._call, self._reach)
        if part.brought and (brought := self._call.get(part.brought)):
            call = call._replace(function=brought)
        with layers.held(x, *self._norms):
            if self._stream.admits(heads, self._attention, call):
                by_frames = replace(heads, frame_rows=lambda _call: part.frame_rows(self._call))
                results = by_frames.attend(self._stream, self._attention, call, inputs)
                self._output_layers = find(self._attention, heads.output)
                self._spare = [kept for kept in results.kept if kept.shape == x.shape and heads.at_once]
                return functools.partial(heads.outputs, self._stream, self._attention, results), results.room
            h = x.new_empty(x.shape)
            for rows in part.chunks(self._call, 4 * x.shape[-1], x.nbytes):
                part.take(h, rows).copy_(inputs(rows, False)[0])
        out = call.given(FIRST, h)()
        return lambda chunks: (functools.partial(part.take, out, rows) for rows in chunks), x.nbytes

    def finish(self, outputs: Outputs, room: int) -> Any:
        part, block, x = self._part, self._block, self._x
        unheld = find(block, part.attention.path, *part.once, *filter(None, (part.gathers, part.norm)))
        held = _modules_without(block, unheld)
        chunks = part.chunks(self._call, working_width(x, held), room)
        joined: dict[int, Tensor] = {}
        synchronise(x)
        with ExitStack() as stack:
            stack.enter_context(layers.held(x, *held, *self._output_layers))
            self._skip_norm(stack)
            for rows, output in zip(chunks, outputs(chunks), strict=True):
                # Only the first chunk asks for new memory, so only it is worth a second try, and runs on a copy.
                first = rows.start == 0 and len(chunks) > 1
                out = retried(self._chunk, rows, output, joined) if first else self._chunk(rows, output, joined)
        return out

    def _chunk(self, rows: slice, output: Callable[[], Tensor], joined: dict[int, Tensor]) -> Any:
        """Writes the chunk's rows into `joined`. The last chunk also updates the other streams."""
        part, last = self._part, rows.stop == self._part.rows_of(self._call)
        piece = _on_copies(part.cut(self._call, rows), rows=rows.start == 0 and not last, other_streams=not last)
        contexts: list[Tensor] = []
        with ExitStack() as stack:
            stack.enter_context(answering(self._attention, lambda *_args, **_kwargs: output()))
            for module in find(self._block, part.gathers) if part.gathers else ():
                gather = functools.partial(
                    self._gather, module, module.forward, piece, rows, None if last else contexts
                )
                stack.enter_context(swapped(module, forward=gather))
            out = piece()
        for context in contexts:  # Only now, as it overwrites the results that a second try would need.
            self._keep_context(rows, context)
        given = first_tensor(piece)
        for place, result in enumerate(tensors(out)):
            if result.shape == given.shape:
                if place not in joined:
                    joined[place] = self._x if result.data_ptr() == given.data_ptr() else self._like_stream()
                part.take(joined[place], rows).copy_(result)
        return with_tensors(out, joined)

    def _gather(
        self, module: Module, forward: Any, piece: Call, rows: slice, later: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Adds a chunk's context to the list `later`. The last chunk has none, and attends to all the contexts."""
        call = Call.of(module, "forward", forward, args, kwargs)
        if later is not None:
            later.append(call.get("context"))
            return torch.zeros_like(first_tensor(call))
        self._keep_context(rows, call.get("context"))
        return _with_all_rows(call, piece, self._call).given("context", self._gathered)()

    def _keep_context(self, rows: slice, context: Tensor) -> None:
        if self._gathered is None:
            self._gathered = self._like_stream()
        self._part.take(self._gathered, rows).copy_(context)

    def _like_stream(self) -> Tensor:
        return self._spare.pop() if self._spare else self._x.new_empty(self._x.shape)
