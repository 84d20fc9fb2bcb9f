"""`replace_sdpa` for one model, which is dense in the first steps and keeps its text rows exact."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..call.sparsity import Sparse
from ..integrations.sdpa_mode import SdpaMode, warn_once
from ..integrations.text_rows import TextRows
from .first_steps import FirstSteps


class ModelMode(SdpaMode):
    """One for each model, since what one block shows of the text rows serves the next."""

    def __init__(
        self, backend: str, sparse: Sparse | None, kernel: str | None, limit: int | None, first_steps: FirstSteps
    ) -> None:
        super().__init__(backend, sparse, kernel, limit)
        self.attended, self.ranks = False, 1  # Of the module that is running.
        self._first_steps, self._dense_step = first_steps, False
        self._text, self._found_text = TextRows(), False

    def __reduce__(self) -> tuple[Any, ...]:
        """A model can be copied or pickled, and its mode with it."""
        return ModelMode, (self.backend, self.sparse, self.kernel, self.scratch_limit, self._first_steps)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if self.sparse is not None:
            self._text.see(func, args, kwargs or {})
        return result

    def attend(self, *args: Any, **kwargs: Any) -> Tensor:
        self.attended = True
        return super().attend(*args, **kwargs)

    def sparse_for(self, q: Tensor, k: Tensor) -> Sparse | None:
        if self.sparse is None or self._dense_step:
            return None
        text = self._text.among(k.shape[-2], self.ranks)
        if text or q.shape[-2] != k.shape[-2]:  # In cross attention the text has calls of its own.
            self._found_text = True
        if not text:
            return self.sparse
        return Sparse(self.sparse.tolerance, self.sparse.density, [*self.sparse.exact_rows, *text])

    @torch.compiler.disable  # Or each step would be compiled anew.
    def before_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._text.forget()
        given = dict(zip(_parameters(model.__class__), args, strict=False)) | kwargs
        self._dense_step = self._first_steps.cover(given.get("timestep"))
        if given.get("token_tags") is not None:
            self._text.see_tags(given["token_tags"])

    def after_model(self, model: Module, args: Any, output: Any) -> None:
        if self.sparse is not None and not (self._dense_step or self._found_text or self.sparse.exact_rows):
            warn_once(
                f"Keel found no text rows in {type(model).__name__}'s attention. "
                "If it has any, name them in Sparse's exact_rows to keep them exact"
            )


@functools.cache
def _parameters(model_class: type[Module]) -> tuple[str, ...]:
    return tuple(inspect.signature(model_class.forward).parameters)[1:]
