"""Self-attention by groups of heads.

Keel projects a group's Q, K and V. The host's own attention module then runs on all the rows as if it had only those
heads, with its layers answered for. So RoPE, masks, gates and the call of the backend are all the host's.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..host import host_sparse
from . import layers, pieces
from .calls import FIRST, Call, Hollow, answering, map_tensors, swapped
from .part import Part, Stream, find, first_tensor
from .retry import retried, synchronise

# Gives some rows of the attention's input. Asked to, it may give them times a power of two, which it then returns.
Input = Callable[[slice, bool], tuple[Tensor, float]]


def _same(x: Tensor) -> Tensor:
    return x


@dataclass
class Results:
    """The groups' results, before the output projection."""

    room: int  # What they leave for other work.
    kept: list[Tensor] = field(default_factory=list)
    parked: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Heads(Part):
    heads: str = "heads"  # The module's attribute.
    by_group: str = ""  # The projection that is cut by heads. It may give Q, K and V, one after the other.
    gates: Callable[[Module], list[Module]] = lambda _module: []  # More such projections, as wide as the results.
    at_once: dict[str, str] = field(default_factory=dict)  # Projections with a norm that spans all heads, or "".
    output: str = ""
    # The room to work in: this share of the bytes of all heads' results, and some more.
    share: float = 1
    spare_bytes: int = pieces.SCRATCH_BYTES
    # How many tensors like its result a group holds at once, from the module, the itemsize and whether RoPE is fused.
    copies: Callable[[Module, int, bool], int] = lambda _module, _itemsize, _fused: 2

    def results_width(self, module: Module) -> int:
        output: Any = module.get_submodule(self.output)
        return int(output.in_features)

    def room(self, results_bytes: int) -> int:
        return int(self.share * results_bytes) + min(self.spare_bytes, results_bytes)

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        x, output = first_tensor(call), module.get_submodule(self.output)
        results = self.attend(stream, module, call, lambda rows, _boost: (self.take(x, rows).contiguous(), 1))
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        chunks = self.chunks(call, 3 * self.results_width(module) + x.shape[-1], results.room)
        with layers.held(x, output):
            for rows, project in zip(chunks, self.outputs(stream, module, results, chunks), strict=True):
                self.take(out, rows).copy_(retried(project))
        return out

    def outputs(
        self, stream: Stream, module: Module, results: Results, chunks: list[slice]
    ) -> Iterator[Callable[[], Tensor]]:
        """For each chunk of rows, a function that gives the module's output."""

        def project(rows: slice, fetched: list[Tensor]) -> Any:
            parts = [*fetched, *(self.take(result, rows) for result in results.kept)]
            joined = torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()
            return module.get_submodule(self.output)(joined)

        for rows, fetched in zip(chunks, stream.parking.chunks(results.parked, chunks, results.kept[0]), strict=True):
            yield functools.partial(project, rows, fetched)

    def attend(self, stream: Stream, module: Module, call: Call, inputs: Input) -> Results:
        x, heads = first_tensor(call), getattr(module, self.heads)
        results_bytes = x.shape[:-1].numel() * self.results_width(module) * x.itemsize
        results = Results(self.room(results_bytes))
        method = getattr(getattr(module, "comfy_attention", None), "method", None)
        groups = pieces.head_groups(
            pieces.HeadCosts(
                heads,
                head_bytes=results_bytes // heads,
                copies=self.copies(module, x.itemsize, x.itemsize == 2 and layers.has_kernels(x.device)),
                made_at_once=sum(map(bool, self.at_once.values())),
                keel_attention=stream.keel_attention and not host_sparse.is_sparse(method),
            ),
            results.room,
        )
        work = _Groups(self, stream, module, call, inputs, groups)
        projections = find(module, self.by_group, *self.at_once, *filter(None, self.at_once.values()))
        with layers.held(x, *projections, *self.gates(module)):
            for group in groups:
                synchronise(x)
                # A second try needs the inputs, and the host's code lets go of those that were made at once.
                results.kept.append(work.attend(group) if self.at_once else retried(work.attend, group))
                if group.parked:
                    results.parked.append(stream.parking.park(len(results.parked), results.kept.pop()))
        if self.at_once:  # There is room to join them now, and the block then has a use for the tensor.
            results.kept = [retried(torch.cat, results.kept, -1)]
        results.room -= sum(result.nbytes for result in results.kept)
        return results


class _Groups:
    """One call's way through its groups."""

    def __init__(
        self, part: Heads, stream: Stream, module: Module, call: Call, inputs: Input, groups: list[pieces.Group]
    ) -> None:
        self._part, self._stream, self._module, self._call, self._inputs = part, stream, module, call, inputs
        self._x, self._heads, self._groups = first_tensor(call), getattr(module, part.heads), groups
        self._made: dict[tuple[Module, range], Tensor] = {}  # Each layer's output for each group.
        self._at_once = {
            layer: module.get_submodule(norm) if norm else _same
            for path, norm in part.at_once.items()
            for layer in find(module, path)
        }

    def attend(self, group: pieces.Group) -> Tensor:
        heads, part, module = group.heads, self._part, self._module
        by_group = [module.get_submodule(part.by_group), *part.gates(module)]
        retried(self._project, by_group, group) if part.at_once else self._project(by_group, group)
        self._stream.parking.settle()

        def of_group(tensor: Tensor) -> Tensor:
            """A table of rotations may have an entry for each head."""
            by_head = tensor.ndim == 6 and tensor.shape[2] == self._heads
            return tensor[:, :, heads.start : heads.stop] if by_head else tensor

        call = self._call.map(lambda name, value: map_tensors(of_group, value) if name in part.cutters else value)
        with ExitStack() as stack:
            stack.enter_context(swapped(module, **{part.heads: len(heads)}))
            for projection in (*by_group, *self._at_once):
                stack.enter_context(answering(projection, lambda _x, key=(projection, heads): self._made.pop(key)))
            for skipped in find(module, part.output, *filter(None, part.at_once.values())):
                stack.enter_context(answering(skipped, _same))
            out: Tensor = call.given(FIRST, Hollow.like(self._x, self._x.shape))()
        for layer in by_group:  # Another node's attention leaves a gate unused.
            self._made.pop((layer, heads), None)
        return out

    def _project(self, by_group: list[Any], group: pieces.Group) -> None:
        part, x, heads = self._part, self._x, group.heads
        width = part.results_width(self._module)
        dim = width // self._heads
        runs: dict[Module, list[slice]] = {}
        uncut: list[Any] = []
        for layer in by_group:
            starts = range(0, layer.out_features, width)
            runs[layer] = [slice(start + heads.start * dim, start + heads.stop * dim) for start in starts]
            if reason := layers.why_uncut(layer, dim):
                uncut.append(layer)
                name = part.by_group if layer is by_group[0] else "The gate"
                self._stream.say(
                    f"{name} cannot be cut by heads, as {reason}. It runs whole for each group, which is slower."
                )
            self._made.pop((layer, heads), None)
            self._made[layer, heads] = self._new(len(starts) * len(heads) * dim)
        columns_made = sum(map(len, runs.values())) * len(heads) * dim
        at_once = self._at_once if group is self._groups[0] else {}
        sizes = {other: [other.out_features // self._heads * len(g.heads) for g in self._groups] for other in at_once}
        for other in at_once:
            for each, size in zip(self._groups, sizes[other], strict=True):
                self._made[other, each.heads] = self._new(size)

        # The input with its INT8 form, or with the tables that the host writes out for each row; then the outputs.
        working = (4 if part.frame_rows(self._call) > 1 else 1.5) * x.shape[-1]
        working += max(columns_made + sum(layer.out_features for layer in uncut), 2 * width * bool(at_once))
        room = group.room - columns_made * (x.shape[:-1].numel() + x.shape[-1]) * x.itemsize  # With the cut weights.
        may_boost = not (uncut or at_once) and all(map(layers.scales_with_its_input, by_group))
        with ExitStack() as cuts:
            for layer in (layer for layer in by_group if layer not in uncut):
                cuts.enter_context(layers.cut(layer, runs[layer]))
            for rows in part.chunks(self._call, int(working), room):
                h, boost = self._inputs(rows, may_boost)
                for layer in by_group:
                    chunk = layer(h)
                    if layer in uncut:
                        chunk = torch.cat([chunk[..., run] for run in runs[layer]], dim=-1)
                    torch.mul(chunk, 1 / boost, out=part.take(self._made[layer, heads], rows))
                for other, norm in at_once.items():
                    del chunk
                    chunk = norm(other(h))
                    for each, columns in zip(self._groups, chunk.split(sizes[other], -1), strict=True):
                        part.take(self._made[other, each.heads], rows).copy_(columns)
                    del columns
                del h, chunk

    def _new(self, width: int) -> Tensor:
        return torch.empty(*self._x.shape[:-1], width, dtype=self._x.dtype, device=self._x.device)
