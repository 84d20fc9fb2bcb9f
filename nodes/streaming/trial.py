"""Whether streaming gives a part's own result.

ComfyUI changes weekly and its version number does not say how. So a few rows of a call run both ways on a twin of the
module. What such a trial cannot reach, a threshold, is looked for in the constants of a block's code.
"""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType
from typing import Any, NoReturn

import torch
from comfy.ldm.modules import attention as host
from torch import Tensor
from torch.nn import Module

from . import twin
from .block import Block
from .calls import FIRST, Call, map_tensors, swapped, tensors
from .heads import Heads
from .parking import Parking
from .part import Part, Stream
from .patches import PATCHED

FEW_ROWS = 24
OPTIONS = "transformer_options"

_TOLERANCE = 1e-4
_LARGEST_PLAIN_NUMBER = 8  # Up to here a constant is an axis or an index. A larger one may be a threshold.
_UNKNOWN = "it is not one that this version of Keel knows"
_one_at_a_time = threading.RLock()


class _ReadsPatch(Exception):
    pass


def _tripwire(*_args: Any, **_kwargs: Any) -> NoReturn:
    raise _ReadsPatch


def _exact_attention(_host_function: Any, *args: Any, **kwargs: Any) -> Any:
    return host.attention_pytorch(*args, **kwargs)


def plain_options(options: dict[str, Any]) -> dict[str, Any]:
    """A run's `transformer_options`, without other nodes' code, which may keep state."""
    code = ("wrappers", "callbacks", "patches", "patches_replace")
    kept = {key: value for key, value in options.items() if key not in code and not callable(value)}
    small = {key: value.cpu() for key, value in kept.items() if isinstance(value, Tensor) and value.numel() <= 4096}
    return kept | small | {"optimized_attention_override": _exact_attention}


@contextmanager
def sealed(module: Module) -> Iterator[None]:
    """Keeps a twin's calls from a plugin that has put its own function in the place of `optimized_attention`."""
    homes = {host, *(sys.modules.get(type(inner).__module__) for inner in module.modules())}
    with _one_at_a_time, torch.no_grad(), ExitStack() as stack:
        for home in homes:
            if hasattr(home, "optimized_attention"):
                stack.enter_context(swapped(home, optimized_attention=host.attention_pytorch))
        yield


def _on_cpu(call: Call) -> Call:
    """With random rows: real ones may be so large that a layer's share of the result would not show."""
    random = twin.seeded()

    def rows_like(x: Tensor) -> Tensor:
        if x.numel() < 1 << 22:
            return random(*x.shape)
        return random(sum(x.shape)).as_strided(x.shape, [1] * x.ndim)  # The part reads only a few of these rows.

    def convert(name: str, value: Any) -> Any:
        if name == OPTIONS and value is not None:
            patches = {kind: [_tripwire] for kind, given in value.get("patches", {}).items() if given}
            return plain_options(value) | {"patches": patches}
        if name == FIRST:
            return map_tensors(rows_like, value)
        return map_tensors(lambda x: x.cpu().float() if x.is_floating_point() else x.cpu(), value)

    return call.map(convert)


def _mixes_rows(axis: int) -> Any:
    """Stands for a block's attention, which has a trial of its own. Its result shows whether it got every row."""

    def forward(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        others = tensors([value for value in (*args, *kwargs.values()) if not isinstance(value, dict)])
        return x.flip(axis) + sum(sum(other.shape) for other in others) % 7

    return forward


def _results(part: Part, module: Any, call: Call, streamed: bool) -> list[Tensor]:
    """They include the first argument, which the part may change."""
    call = _on_cpu(call)._replace(function=getattr(module, part.method))
    stream = Stream(True, say=lambda _text: None, admits=lambda *_: False, parking=Parking(), is_trial=True)
    out = tensors(part.run(stream, module, call) if streamed else call())
    if not out:
        raise TypeError("the result has no tensors")
    return [tensor.clone() for tensor in out] + [x for x in tensors(call.get(FIRST)) if x.is_contiguous()]


def _constants(code: CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        yield from _constants(constant) if isinstance(constant, CodeType) else (constant,)


def _threshold(module: Module) -> float | None:
    forwards = [vars(kind)["forward"] for kind in type(module).__mro__[:-2] if "forward" in vars(kind)]
    numbers = (c for forward in forwards for c in _constants(forward.__code__) if isinstance(c, int | float))
    return next((number for number in numbers if abs(number) > _LARGEST_PLAIN_NUMBER), None)


def _agrees(part: Part, module: Module, call: Call) -> bool:
    small = twin.twin_of(module, twin.seeded())
    if isinstance(part, Block):
        small.get_submodule(part.attention.path).forward = _mixes_rows(part.axis)
    with sealed(small):
        expected, found = (_results(part, small, call, streamed) for streamed in (False, True))
    return len(found) == len(expected) and all(
        ours.shape == theirs.shape and (ours - theirs).norm() <= _TOLERANCE * theirs.norm()
        for ours, theirs in zip(found, expected, strict=True)
    )


def why_not(part: Part, module: Module, call: Call, cut: bool) -> str | None:
    """Why the part cannot stream this call, if it cannot. With `cut`, only its last rows are tried."""
    try:
        if isinstance(part, Block | Heads) and (threshold := _threshold(module)) is not None:
            return f"{_UNKNOWN}: its code depends on {threshold}"
        rows = part.rows_of(call)
        few = part.cut(call, slice(max(0, rows - FEW_ROWS), rows)) if cut else call
        return None if _agrees(part, module, few) else f"{_UNKNOWN}: it computes something else in pieces"
    except _ReadsPatch:
        return PATCHED
    except Exception as error:  # Code that Keel does not know may raise anything.
        logging.getLogger("keel").debug("The trial of the %s failed", part.name, exc_info=True)
        return f"{_UNKNOWN}: a trial of it raised {type(error).__name__}"
