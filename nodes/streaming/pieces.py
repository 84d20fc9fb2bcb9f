"""How rows are cut into chunks and heads into groups. Only shapes decide, so that a seed gives the same video twice."""

from dataclasses import dataclass
from typing import NamedTuple

SCRATCH_BYTES = 128 << 20  # Keel's attention takes about a head's result for each head, up to this.

_TILE_ROWS = 256
_MOST_ROWS = 16384
_MOST_KEPT_GROUPS = 4
_FOREIGN_SCRATCH = 3  # SageAttention's, in results for each head. comfy-kitchen's is half of it.


def row_chunks(rows: int, row_bytes: int, room: int, frame_rows: int = 1) -> list[slice]:
    """At least two chunks of about one size, whose tensors take `row_bytes` a row and fit in `room`.

    Each is some whole frames, or lies within one.
    """
    most = max(1, min(room // row_bytes, _MOST_ROWS, -(-rows // 2)))
    if frame_rows > most and frame_rows > _TILE_ROWS:
        frames = _runs(0, rows, frame_rows, most=frame_rows)
        return [chunk for frame in frames for chunk in _runs(frame.start, frame.stop, _TILE_ROWS, most)]
    tile = _TILE_ROWS if rows > _TILE_ROWS else -(-rows // 2)  # So that a trial on a few rows is cut too.
    return _runs(0, rows, frame_rows if 1 < frame_rows < rows else tile, most)


def _runs(start: int, stop: int, tile: int, most: int) -> list[slice]:
    tiles = -(-(stop - start) // tile)
    count = -(-tiles // max(1, most // tile))
    size = -(-tiles // count) * tile
    return [slice(first, min(first + size, stop)) for first in range(start, stop, size)]


class HeadCosts(NamedTuple):
    heads: int
    head_bytes: int  # Of one head's result.
    copies: int  # The tensors of that size that a head holds while it is attended, its result included.
    made_at_once: int  # The tensors of that size that are made for all heads first, and kept until each head's turn.
    keel_attention: bool

    def of_group(self, size: int) -> int:
        results = size * self.head_bytes
        keels_scratch = min(results, max(SCRATCH_BYTES, self.head_bytes))
        return self.copies * results + (keels_scratch if self.keel_attention else _FOREIGN_SCRATCH * results)

    def held(self, first: int, done: int) -> int:
        """Between two groups, if the results before head `first` are parked."""
        return (done - first + self.made_at_once * (self.heads - done)) * self.head_bytes


@dataclass(frozen=True)
class Group:
    heads: range
    room: int  # What the other groups' tensors leave it while it is projected.
    parked: bool  # Whether its result waits in system memory.


def head_groups(costs: HeadCosts, room: int) -> list[Group]:
    """Groups of heads that are attended in turn within `room`, each as large as fits.

    Each costs a pass over the block's input. If the results crowd the later groups, the first ones are parked until
    the rest need only a few.
    """
    heads = costs.heads

    def greedy(first: int) -> list[range]:
        groups: list[range] = []
        while (done := groups[-1].stop if groups else first) < heads:
            left = room - costs.held(first, done)
            size = next((size for size in range(heads - done, 1, -1) if costs.of_group(size) <= left), 1)
            groups.append(range(done, done + size))
        return groups

    def will_do(kept: list[range]) -> bool:
        fits = costs.held(kept[0].start, heads - 1) + costs.of_group(1) <= room
        few = len(kept) <= _MOST_KEPT_GROUPS * (1 if costs.keel_attention else 2)
        return len(kept) == 1 or costs.made_at_once > 0 or (fits and few)

    groups, leaving, kept = [], 0, greedy(0)
    while not will_do(kept):
        groups.append(Group(kept[0], room - leaving, parked=True))
        leaving, kept = len(kept[0]) * costs.head_bytes, greedy(kept[0].stop)
    taken = [costs.held(kept[0].start, group.start) for group in kept]
    taken[0] += leaving
    return groups + [Group(group, room - held, parked=False) for group, held in zip(kept, taken, strict=True)]
