"""What a sparse call asks for."""

import itertools
import numbers
import operator
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

Ranges = tuple[tuple[int, int], ...]  # Of rows, as (start, stop).


@dataclass(frozen=True, init=False)
class Sparse:
    """Attends in full only to the tiles of keys that matter, and to summaries of the rest.

    Give one of `tolerance`, the relative L2 error that each head may gain, and `density`, the share of tiles to keep.
    `exact_rows` are (start, stop) ranges that stay dense, both as queries and as keys. Like slices, they may reach past
    the end.
    """

    tolerance: float | None
    density: float | None
    exact_rows: Ranges

    def __init__(
        self,
        tolerance: float | None = None,
        density: float | None = None,
        exact_rows: Iterable[Iterable[int]] | None = None,
    ) -> None:
        if (tolerance is None) == (density is None):
            raise ValueError("Sparse takes either a tolerance or a density")
        object.__setattr__(self, "tolerance", _checked_share("tolerance", tolerance))
        object.__setattr__(self, "density", _checked_share("density", density))
        object.__setattr__(self, "exact_rows", _checked_ranges(() if exact_rows is None else exact_rows))


@dataclass(frozen=True, eq=False)
class BlockMask:
    """Softmax over the kept blocks of `size` queries by `size` keys, and nothing else. A row with none gives zeros.

    `keep` is boolean, [batch or 1, heads or 1, ceil(queries / size), ceil(keys / size)].
    """

    keep: Tensor
    size: int = 64

    def __post_init__(self) -> None:
        if not isinstance(self.keep, Tensor):
            raise TypeError(f"BlockMask's keep must be a torch.Tensor, not {type(self.keep).__name__}")
        if self.keep.dtype != torch.bool or self.keep.layout != torch.strided:
            raise TypeError(f"BlockMask's keep must be dense and boolean, not {self.keep.dtype}, {self.keep.layout}")
        if not isinstance(self.size, int) or self.size not in (64, 128):
            raise ValueError(f"BlockMask's size must be 64 or 128, not {self.size!r}")

    def check(self, q: Tensor, k: Tensor) -> None:
        if self.keep.device != q.device:
            raise ValueError(f"BlockMask's keep must be on q's device, {q.device}, not on {self.keep.device}")
        shape, (batch, heads) = self.keep.shape, q.shape[:2]
        rows, columns = ((x.shape[2] + self.size - 1) // self.size for x in (q, k))
        if len(shape) != 4 or shape[0] not in (1, batch) or shape[1] not in (1, heads) or shape[2:] != (rows, columns):
            raise ValueError(
                f"BlockMask's keep must be [{batch} or 1, {heads} or 1, {rows}, {columns}] at size {self.size}, "
                f"not {list(shape)}"
            )


Sparsity = Sparse | BlockMask


def merge_ranges(given: Ranges, rows: int, most: int) -> list[tuple[int, int]]:
    """In order, apart and within `rows`. If there are more than `most`, the narrowest gaps are closed."""
    ranges: list[tuple[int, int]] = []
    for start, stop in sorted(given):
        if ranges and start <= ranges[-1][1]:
            ranges[-1] = (ranges[-1][0], max(min(stop, rows), ranges[-1][1]))
        elif start < min(stop, rows):
            ranges.append((start, min(stop, rows)))
    widest = sorted(range(1, len(ranges)), key=lambda index: ranges[index - 1][1] - ranges[index][0])
    firsts = [0, *sorted(widest[: most - 1]), len(ranges)] if ranges else []
    return [(ranges[first][0], ranges[end - 1][1]) for first, end in itertools.pairwise(firsts)]


def _checked_share(name: str, share: float | None) -> float | None:
    if share is None:
        return None
    if isinstance(share, bool) or not isinstance(share, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(share).__name__}")
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be over 0 and at most 1 (0.05 is 5%), not {share}")
    return max(float(share), 1e-30)  # The kernels take float32, in which zero means "not given".


def _checked_ranges(given: Iterable[Iterable[int]]) -> Ranges:
    try:
        ranges = tuple((operator.index(start), operator.index(stop)) for start, stop in given)
    except (TypeError, ValueError):
        raise TypeError(f"exact_rows must be (start, stop) pairs of whole numbers, not {given!r:.80}") from None
    for start, stop in ranges:
        if not 0 <= start <= stop:
            raise ValueError(f"exact_rows must have 0 <= start <= stop, not ({start}, {stop})")
    return ranges
