"""What a sparse call asks for."""

import itertools
import numbers
import operator
from collections.abc import Iterable
from dataclasses import dataclass

_MOST_RANGES = 16  # Sparsity::kMostRanges in native/kernels/params.h.


@dataclass(frozen=True, init=False)
class Sparse:
    """Attends in full only to the tiles of keys that matter, and to summaries of the rest.

    Give one of `tolerance`, the relative L2 error that each head may gain, and `density`, the share of tiles to keep.
    `exact_rows` are (start, stop) ranges that stay dense, both as queries and as keys. Like slices, they may reach past
    the end.
    """

    tolerance: float | None
    density: float | None
    exact_rows: tuple[tuple[int, int], ...]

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

    def for_planner(self, rows: int) -> tuple[float, float, list[tuple[int, int]]]:
        """With the ranges in order, apart and within `rows`. If there are too many, the narrowest gaps become exact."""
        ranges: list[tuple[int, int]] = []
        for start, stop in sorted(self.exact_rows):
            if ranges and start <= ranges[-1][1]:
                ranges[-1] = (ranges[-1][0], max(min(stop, rows), ranges[-1][1]))
            elif start < min(stop, rows):
                ranges.append((start, min(stop, rows)))
        widest = sorted(range(1, len(ranges)), key=lambda index: ranges[index - 1][1] - ranges[index][0])
        firsts = [0, *sorted(widest[: _MOST_RANGES - 1]), len(ranges)] if ranges else []
        merged = [(ranges[first][0], ranges[end - 1][1]) for first, end in itertools.pairwise(firsts)]
        # The kernels take float32, in which zero means "not given".
        tolerance, density = (0.0 if share is None else max(share, 1e-30) for share in (self.tolerance, self.density))
        return tolerance, density, merged


def _checked_share(name: str, share: float | None) -> float | None:
    if share is None:
        return None
    if isinstance(share, bool) or not isinstance(share, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {type(share).__name__}")
    if not 0 < share <= 1:
        raise ValueError(f"{name} must be over 0 and at most 1 (0.05 is 5%), not {share}")
    return float(share)


def _checked_ranges(given: Iterable[Iterable[int]]) -> tuple[tuple[int, int], ...]:
    try:
        ranges = tuple((operator.index(start), operator.index(stop)) for start, stop in given)
    except (TypeError, ValueError):
        raise TypeError(f"exact_rows must be (start, stop) pairs of whole numbers, not {given!r:.80}") from None
    for start, stop in ranges:
        if not 0 <= start <= stop:
            raise ValueError(f"exact_rows must have 0 <= start <= stop, not ({start}, {stop})")
    return ranges
