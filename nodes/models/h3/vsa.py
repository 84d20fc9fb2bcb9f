"""Video Sparse Attention as FastH3 was trained for it, on plain tensors.

Rows are gathered into tiles. A video tile attends to the prefix, which is all but the generated video, and to the video
tiles whose mean keys best match its mean query. Attention among the tiles' means, times a gate, is added to every row.

Each tensor has a name before the next is made, so that an error keeps it alive, as ComfyUI's model compiler needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import keel_attention

EDGE = 4
TILE = EDGE**3
WORKING_COPIES = 2  # Of the result: a piece's padded Q, K, V and output, with its scores and its mask.

_PIECES = 4
_QUERY_TILES = 1024  # Scored at a time, which takes less memory than their head's output.

Attend = Callable[[Tensor, Tensor, Tensor, Tensor, keel_attention.BlockMask], Tensor]  # The fourth is a key mask.


class Tiles(NamedTuple):
    """A tile has `TILE` slots, with its live rows first. The others are padding, and hold zeros."""

    prefix: int  # How many of the first tiles are not of the video.
    rows: Tensor  # The row in each slot.
    live: Tensor  # [tiles, TILE]
    sizes: Tensor  # [tiles, 1, 1]: how many slots are live.
    padding: Tensor  # The other slots.
    slot_of_row: Tensor
    tile_of_row: Tensor

    def gather(self, x: Tensor) -> Tensor:
        """[slots, heads, dim] from [rows, heads, dim]."""
        return x[self.rows].index_fill_(0, self.padding, 0)

    def means(self, x: Tensor) -> Tensor:
        """[heads, tiles, dim] in float32, from [slots, heads, dim]."""
        return x.unflatten(0, (-1, TILE)).sum(1, dtype=torch.float32).div_(self.sizes).transpose(0, 1)


def tiles_of(prefix: Sequence[range], video: range, grid: tuple[int, ...], device: torch.device) -> Tiles:
    """Each run of the prefix is cut by itself, and the video's grid into boxes."""

    def padded(rows: range, shape: tuple[int, ...], edge: int) -> Tensor:
        ends = [end for size in reversed(shape) for end in (0, -size % edge)]
        return torch.nn.functional.pad(torch.arange(rows.start, rows.stop).view(shape), ends, value=-1)

    boxes = padded(video, grid, EDGE).unfold(0, EDGE, EDGE).unfold(1, EDGE, EDGE).unfold(2, EDGE, EDGE)
    boxes = boxes.reshape(-1, TILE)
    boxes = boxes.gather(1, (boxes < 0).argsort(dim=1, stable=True))
    rows = torch.cat([*(padded(run, (len(run),), TILE).view(-1, TILE) for run in prefix if run), boxes])
    live = rows >= 0
    slots, padding = (where.flatten().nonzero()[:, 0] for where in (live, ~live))
    slot_of_row = torch.empty_like(slots).index_put_((rows[live],), slots)
    sizes = live.sum(1).float().view(-1, 1, 1)
    tensors = rows.clamp(min=0).flatten(), live, sizes, padding, slot_of_row, slot_of_row // TILE
    return Tiles(len(rows) - len(boxes), *(tensor.to(device) for tensor in tensors))


def _select(means: list[Tensor], prefix: int, keep: float) -> tuple[Tensor, Tensor]:
    """From the tiles' means: which tiles each one attends to, and its coarse output."""
    q, k, v = means
    heads, count, dim = q.shape
    best = max(1, math.ceil(keep * (count - prefix) - 1e-6))
    kept = torch.zeros(heads, count, count, dtype=torch.bool, device=q.device)
    kept[:, :prefix] = kept[:, :, :prefix] = True
    q, coarse = q * dim**-0.5, []
    for some, their_kept in zip(q.split(_QUERY_TILES, 1), kept.split(_QUERY_TILES, 1), strict=True):
        scores = some @ k.mT
        their_kept[..., prefix:].scatter_(2, scores[..., prefix:].topk(best, sorted=False).indices, True)
        scores = scores.softmax(2)
        coarse.append(scores @ v)
        del scores
    return kept, torch.cat(coarse, 1)


def _branches(operands: list[Tensor], tiles: Tiles, keep: float, attend: Attend) -> tuple[Tensor, Tensor]:
    """The fine output of each slot, and the coarse one of each tile."""
    gathered, means = [], []
    for x in operands:
        gathered.append(tiles.gather(x))
        means.append(tiles.means(gathered[-1]))
    kept, coarse = _select(means, tiles.prefix, keep)
    q, k, v = (x.transpose(0, 1)[None] for x in gathered)
    fine = attend(q, k, v, tiles.live.view(1, 1, 1, -1), keel_attention.BlockMask(kept[None], size=TILE))
    return fine[0].transpose(0, 1), coarse.transpose(0, 1).to(fine.dtype, memory_format=torch.contiguous_format)


def attention(q: Tensor, k: Tensor, v: Tensor, gate: Tensor, tiles: Tiles, keep: float, attend: Attend) -> Tensor:
    """All are [rows, heads, dim]. The result is written over `gate`, a few heads at a time."""
    size = -(-q.shape[1] // _PIECES)
    for *operands, out in zip(*(x.split(size, 1) for x in (q, k, v, gate)), strict=True):
        fine, coarse = _branches(operands, tiles, keep, attend)
        fine = fine[tiles.slot_of_row]
        coarse = coarse[tiles.tile_of_row]
        torch.addcmul(fine, out, coarse, out=out)
        del fine, coarse
    return gate
