"""One extra evaluation of a model under another policy, which its sampling run neither counts nor measures."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..host import bypass, host_sparse
from ..models.layout import Options
from .override import Override
from .policy import Policy
from .tally import Tally

KEY = "keel_trial"  # Marks the evaluation's `transformer_options`.


@contextmanager
def trial(policy: Policy, options: Options, conditions: dict[str, Any]) -> Iterator[tuple[Options, Tally]]:
    """Gives the `transformer_options` to pass to `apply_model` in place of `options`, and the tally of its calls.

    The policy takes every call, also from a later attention node and from ComfyUI's own sparse attention.
    """
    override = Override(policy)
    attend = torch.compiler.disable(override.__call__)

    def installed(_hosts_function: Any, *arguments: Any, **named: Any) -> Any:
        return attend(*arguments, **named)

    vars(installed)["container_function"] = attend
    options = host_sparse.without_node(options, installed) | {bypass.OVERRIDE: installed, KEY: True}
    with policy.observe(options, conditions) as observed:
        yield observed, override.tally
