"""What the policy needs to know of a model's rows."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from keel_attention.call.layouts import Shape

Options = dict[str, Any]  # ComfyUI's `transformer_options`.
Ranges = list[tuple[int, int]]

OWN_HOOK = "keel"  # The key of a hook that Keel has put on a module. It works on pieces too.


class Layout:
    """For a model whose self-attention has only rows of picture."""

    # Whether the model sends `low_precision_attention=False` only because SageAttention mishandles masks.
    low_precision_flag_is_for_sage = False

    def observe(self, options: Options, conditions: dict[str, Any]) -> AbstractContextManager[Options]:
        """Encloses one evaluation of the model. The options that it gives carry what `exact_rows` will need."""
        return nullcontext(options)

    def exact_rows(self, shape: Shape, options: Options, sparse_references: bool) -> Ranges | None:
        """The rows of a sparse call that get full attention, or None if they cannot be told."""
        return []
