"""LTX's rows: the video, then its guides. Text and audio have calls of their own.

A guide of any strength but 1 splits self-attention in two: the video's queries, with a bias on the guides' keys, and
the guides' queries, with a mask for each.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keel_attention.call.layouts import Shape

from ..layout import Layout, Options, Ranges

_FIRST_GUIDE = "keel_ltx_first_guide"


class LtxLayout(Layout):
    low_precision_flag_is_for_sage = True

    def observe(self, options: Options, conditions: dict[str, Any]) -> AbstractContextManager[Options]:
        """The model drops some of the guides' rows, so they are counted from their start."""
        guides, latent = conditions.get("keyframe_idxs"), conditions.get("denoise_mask")
        if guides is None or latent is None:
            return nullcontext(options)
        return nullcontext(options | {_FIRST_GUIDE: max(latent.shape[2:].numel() - guides.shape[2], 0)})

    def exact_rows(self, shape: Shape, options: Options, sparse_references: bool) -> Ranges | None:
        first_guide = min(options.get(_FIRST_GUIDE, shape.keys), shape.queries)
        return [(first_guide, shape.keys)] if first_guide < shape.keys else []
