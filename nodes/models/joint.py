"""The rows of any other model, which may join its text to its picture, as Flux, HunyuanVideo and Qwen-Image do."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from keel_attention.call.layouts import Shape
from keel_attention.integrations.text_rows import TextRows

from .layout import Layout, Options, Ranges

_TEXT = "keel_text_rows"


class JointLayout(Layout):
    @contextmanager
    def observe(self, options: Options, conditions: dict[str, Any]) -> Iterator[Options]:
        with TextRows() as text:
            yield options | {_TEXT: text}

    def exact_rows(self, shape: Shape, options: Options, sparse_references: bool) -> Ranges | None:
        return options[_TEXT].among(shape.keys) if _TEXT in options else None
