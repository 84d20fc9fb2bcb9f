"""Learns which rows of a diffusion transformer's joint attention are text, so that sparse calls keep them exact."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Ranges = list[tuple[int, int]]


class TextRows(TorchFunctionMode):
    """Models put their text before or after the image, and say so nowhere. But they join the two with `torch.cat`.

    As a context it watches for that. What one block shows serves the later ones, which may be given joined rows.
    """

    def __init__(self) -> None:
        super().__init__()
        self.forget()

    def forget(self) -> None:
        self._joins: list[list[int]] = []  # The lengths of the parts.
        self._tagged: tuple[int, Ranges] = (0, [])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Before torch 2.11, torch.compile cannot trace that method under a mode.
        result = (torch.unflatten if func is Tensor.unflatten else func)(*args, **(kwargs or {}))
        self.see(func, args, kwargs or {})
        return result

    def see(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """A torch call that succeeded. The rows are axis 1 of [batch, rows, ...] or 2 of [batch, heads, rows, dim]."""
        if func not in (torch.cat, torch.concat, torch.concatenate):
            return
        tensors = args[0] if args else kwargs["tensors"]
        axes, dim = tensors[0].ndim, args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis", 0))
        if axes in (3, 4) and 0 < dim % axes < axes - 1 and all(tensor.ndim == axes for tensor in tensors):
            lengths = [tensor.shape[dim] for tensor in tensors]
            if _short_parts(lengths) and lengths not in self._joins:
                self._joins = [*self._joins, lengths]

    def see_tags(self, tags: Tensor) -> None:
        """MiniMax H3 is given each row's modality, with 0 for video. Reading them waits for the GPU."""
        others, lengths = (tags != 0).unique_consecutive(return_counts=True)
        runs = itertools.pairwise([0, *lengths.cumsum(0).tolist()])
        self._tagged = len(tags), list(itertools.compress(runs, others.tolist()))

    def among(self, rows: int, ranks: int = 1) -> Ranges:
        """In a call on `rows` keys, which context parallelism may have gathered from `ranks` ranks."""
        if rows == self._tagged[0]:
            return self._tagged[1]
        return [text for lengths in self._joins for text in _text_of_join(lengths, rows, ranks)]


def _text_of_join(lengths: list[int], rows: int, ranks: int) -> Ranges:
    own, text = sum(lengths), _short_parts(lengths)
    if rows == own:
        return text
    # Each rank joined its own shares, and another's share of each part may be a row longer or shorter.
    slack = (ranks - 1) * len(lengths)
    if abs(rows - ranks * own) > slack:
        return []
    slack += len(lengths)
    return [
        (max(rank * own + start - slack, 0), rank * own + stop + slack) for rank in range(ranks) for start, stop in text
    ]


def _short_parts(lengths: list[int]) -> Ranges:
    """Those under half of the longest. A second image or more frames are not text."""
    ranges, start = [], 0
    for length in lengths:
        if 0 < 2 * length < max(lengths):
            ranges.append((start, start + length))
        start += length
    return ranges
