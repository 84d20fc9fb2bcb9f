"""Times a card, so that `auto` can choose by measurement instead of by the built-in rule."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from .. import native, safety
from ..api import attention
from ..call import size_rule
from ..call.route import forget_routes
from ..errors import Unsupported
from . import inputs, timing
from .suite import Case

# Queries and keys double from 256 to 32,768 in every proportion. The longest are left out: they teach nothing more.
_LENGTHS = [256 << step for step in range(8)]
CASES = [
    Case(heads, dim, queries, keys)
    for dim, heads, queries, keys in itertools.product((64, 128, 256), (8, 32), _LENGTHS, _LENGTHS)
    if keys >= 512 and heads * dim * queries * keys <= 1 << 38
]
_KERNEL_CASE = Case(16, 128, 12_288, 12_288)
_SECONDS_EACH = 0.005


def tune(device: torch.device, progress: Callable[[int, int], object]) -> dict[str, Any]:
    """Stores the new rule and returns it as `size_rule.table` does. `progress(done, total)` may raise to cancel."""
    if device.type != "cuda":
        raise Unsupported("tuning needs an NVIDIA GPU")
    index = torch.cuda.current_device() if device.index is None else device.index
    with safety.recording("tune"):
        size_rule.store(index, *measure(device, CASES, progress))
    forget_routes()
    return size_rule.table(index)


def measure(
    device: torch.device, wanted: list[Case], progress: Callable[[int, int], object]
) -> tuple[str, list[tuple[float, ...]]]:
    """The fastest kernel, and the timings that `size_rule.store` takes. Cases with huge tensors are left out."""
    noise = torch.randn(3, 1 << 25, dtype=inputs.half_dtype(device), device=device, generator=torch.Generator(device))
    cases = [case for case in wanted if case.heads * case.dim * max(case.queries, case.keys) <= noise.shape[1]]

    def milliseconds(case: Case, seconds: float, **options: Any) -> float:
        lengths = (case.queries, case.keys, case.keys)
        q, k, v = (
            x[: rows * case.heads * case.dim].view(1, rows, case.heads, case.dim).transpose(1, 2)
            for x, rows in zip(noise, lengths, strict=True)
        )
        return timing.milliseconds(functools.partial(attention, q, k, v, **options), device, seconds)

    progress(0, len(cases))
    milliseconds(_KERNEL_CASE, 0.3, backend="int8")  # Raises if no kernel may run, and warms the card up.
    kernels = {}
    for kernel in native.load().kernels():
        if kernel["dim"] == _KERNEL_CASE.dim and not (kernel["masked"] or kernel["sparse"] or kernel["blocks"]):
            try:
                kernels[kernel["name"]] = milliseconds(_KERNEL_CASE, 0.3, backend="int8", kernel=kernel["name"])
            except Unsupported:
                continue
    fastest = min(kernels, key=kernels.__getitem__)

    timings: list[tuple[float, ...]] = []
    for done, case in enumerate(cases, 1):
        int8 = milliseconds(
            case, _SECONDS_EACH, backend="int8", kernel=fastest if case.dim == _KERNEL_CASE.dim else None
        )
        timings.append((*case, int8, milliseconds(case, _SECONDS_EACH, backend="pytorch")))
        progress(done, len(cases))
    return fastest, timings
