"""MiniMax H3's rows: text, keyframes or references, audio and video, in one sequence."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keel_attention.call.layouts import Shape

from ..layout import Layout, Options, Ranges

PUBLISHED = "minimax_h3_layout"  # Not by ComfyUI 0.33.
_GIVEN = "keel_h3_layout"


class H3Layout(Layout):
    def observe(self, options: Options, conditions: dict[str, Any]) -> AbstractContextManager[Options]:
        return nullcontext(options | {_GIVEN: (conditions.get("minimax_payload") or {}).get("layout")})

    def exact_rows(self, shape: Shape, options: Options, sparse_references: bool) -> Ranges | None:
        layout = options.get(PUBLISHED) or options.get(_GIVEN)
        if layout is None or layout.seq_len != shape.keys:
            return None
        sparse_kinds = (
            ("video", "ref_img") if sparse_references else ("video",)
        )  # A reference video is a "ref_img" too.
        return [(start, stop) for start, stop, kind in layout.segments if kind not in sparse_kinds]
