"""Learns which rows of a diffusion transformer's joint attention are text, so that sparse calls keep them exact."""

import itertools
from collections.abc import Sequence

from torch import Tensor

Ranges = list[tuple[int, int]]


class TextRows:
    """Models put their text before or after the image, and say so nowhere. But they join the two with `torch.cat`.

    What one block shows serves the later ones, which may be given the rows already joined.
    """

    def __init__(self) -> None:
        self._joined: list[int] = []  # The lengths of the parts.
        self._tagged: tuple[int, Ranges] = (0, [])

    def forget(self) -> None:
        self._joined, self._tagged = [], (0, [])

    def see_cat(self, tensors: Sequence[Tensor], dim: int = 0) -> None:
        """The rows are axis 1 of [batch, rows, ...] or axis 2 of [batch, heads, rows, dim]."""
        axes = tensors[0].ndim
        if axes in (3, 4) and 0 < dim % axes < axes - 1 and all(tensor.ndim == axes for tensor in tensors):
            lengths = [tensor.shape[dim] for tensor in tensors]
            if _short_parts(lengths):
                self._joined = lengths

    def see_tags(self, tags: Tensor) -> None:
        """MiniMax H3 is given each row's modality, with 0 for video. Reading them waits for the GPU."""
        others, lengths = (tags != 0).unique_consecutive(return_counts=True)
        runs = itertools.pairwise([0, *lengths.cumsum(0).tolist()])
        self._tagged = len(tags), list(itertools.compress(runs, others.tolist()))

    def among(self, rows: int, ranks: int) -> Ranges:
        """In a call on `rows` keys, which context parallelism may have gathered from `ranks` ranks."""
        if rows == self._tagged[0]:
            return self._tagged[1]
        own, text = sum(self._joined), _short_parts(self._joined)
        if rows == own:
            return text
        # Each rank joined its own shares, and another's share of each part may be a row longer or shorter.
        slack = (ranks - 1) * len(self._joined)
        if abs(rows - ranks * own) > slack:
            return []
        slack += len(self._joined)
        return [
            (max(rank * own + start - slack, 0), rank * own + stop + slack)
            for rank in range(ranks)
            for start, stop in text
        ]


def _short_parts(lengths: list[int]) -> Ranges:
    """Those under half of the longest. A second image or more frames are not text."""
    ranges, start = [], 0
    for length in lengths:
        if 2 * length < max(lengths):
            ranges.append((start, start + length))
        start += length
    return ranges
