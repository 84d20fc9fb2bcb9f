"""A part of a model that can be streamed, and how its arguments are cut by rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from . import layers, pieces
from .calls import FIRST, Call, tensors
from .parking import Parking

Cutter = Callable[[Any, slice, int], Any]  # Gives some rows of an argument, from those and the number of all.


def along(axis: int) -> Cutter:
    return lambda tensor, rows, _count: None if tensor is None else tensor[(slice(None),) * axis + (rows,)]


def by_frames(table: Tensor, rows: slice, frame_rows: int) -> tuple[Tensor, int]:
    """What some rows need of a table with an entry for each frame on axis 1, and how many rows share each entry."""
    frames = slice(rows.start // frame_rows, -(-rows.stop // frame_rows))
    if frames.stop - frames.start == 1 or rows.start % frame_rows == rows.stop % frame_rows == 0:
        return table[:, frames], (rows.stop - rows.start) // (frames.stop - frames.start)
    return table[:, torch.arange(rows.start, rows.stop, device=table.device) // frame_rows], 1


def find(owner: Module, *paths: str) -> list[Module]:
    """The submodules that are there. A list of modules stands for its members."""
    found: list[Module] = []
    for path in paths:
        module: Any = owner
        for name in filter(None, path.split(".")):
            module = getattr(module, name, None)
        found += module if isinstance(module, torch.nn.ModuleList) else [module] * isinstance(module, Module)
    return found


@dataclass(frozen=True)
class Stream:
    """What a streamed part is told about the run."""

    keel_attention: bool  # Other backends take scratch in proportion to the heads that they are given.
    say: Callable[[str], None]  # Tells the user something, once.
    admits: Callable[["Part", Module, Call], bool]  # Whether a part within this one may be streamed.
    parking: Parking
    is_trial: bool = False


@dataclass(frozen=True)
class Part:
    name: str
    path: str  # From the network, or from the block that it is in.
    cutters: dict[str, Cutter] = field(default_factory=dict)  # For the arguments that hold rows.
    axis: int = 1  # Of the rows, in the first argument and in the results.
    method: str = "forward"
    count: Callable[[Call], int] | None = None  # Of the rows, if they are not all of the first argument's.
    frame_rows: Callable[[Call], int] = lambda _call: 1  # Chunks of whole frames spare the host some tables.

    def run(self, stream: Stream, module: Module, call: Call) -> Any:
        """The result of `call`, in less memory."""
        raise NotImplementedError

    def inside(self) -> tuple["Part", ...]:
        """What is streamed by itself if this part is left whole."""
        return ()

    def sees_pieces(self, module: Module) -> Iterable[Module]:
        """The submodules that get only some of the rows or heads at a time."""
        return list(module.modules())[1:]

    def rows_of(self, call: Call) -> int:
        return self.count(call) if self.count else int(first_tensor(call).shape[self.axis])

    def take(self, tensor: Tensor, rows: slice) -> Tensor:
        return tensor.narrow(self.axis, rows.start, rows.stop - rows.start)

    def cut(self, call: Call, rows: slice) -> Call:
        cutters, count = {FIRST: along(self.axis)} | self.cutters, self.rows_of(call)
        return call.map(lambda name, value: cutters[name](value, rows, count) if name in cutters else value)

    def chunks(self, call: Call, width: int, room: int) -> list[slice]:
        """For work that holds `width` elements for each row."""
        x = first_tensor(call)
        row_bytes = x.shape[: self.axis].numel() * width * x.itemsize
        if x.is_cuda and not layers.has_kernels(x.device):  # PyTorch's operators then keep intermediates in 32 bits.
            room //= 3
        return pieces.row_chunks(self.rows_of(call), row_bytes, room, self.frame_rows(call))


def first_tensor(call: Call) -> Tensor:
    return tensors(call.get(FIRST))[0]


def working_width(x: Tensor, modules: Iterable[Module]) -> int:
    """The elements of a row that these modules hold at once: a feed-forward's, and three like the stream's own."""
    linear: list[Any] = [module for module in modules if layers.is_linear(module)]
    widest = max((layer.out_features for layer in linear), default=0)
    return int(3 * x.shape[-1] + widest + max((layer.in_features for layer in linear), default=0))
