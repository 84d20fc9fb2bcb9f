"""The named shapes, and the speed and error of each contender on them."""

import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..errors import DeviceFault, is_out_of_memory
from . import inputs, timing
from .contenders import Attention

Row = dict[str, Any]


class Case(NamedTuple):
    heads: int
    dim: int
    queries: int
    keys: int

    def make(self, device: torch.device) -> inputs.Qkv:
        return inputs.make("gaussian", self.queries, self.keys, self.heads, self.dim, device=device)

    def tops(self, ms: float) -> float:
        return 4 * self.heads * self.dim * self.queries * self.keys / ms / 1e9


SHAPES = {
    "h3": Case(56, 128, 30_000, 30_000),
    "h3-window": Case(56, 128, 4_096, 58_000),
    "h3-limit": Case(56, 128, 512, 299_520),
    "h3-50s": Case(56, 128, 512, 314_437),
    "wan-720p": Case(40, 128, 75_600, 75_600),
    "flux": Case(24, 128, 4_608, 4_608),
    "sdxl": Case(10, 64, 4_096, 4_096),
    "wan-cross": Case(40, 128, 32_760, 512),
    "dim-64": Case(32, 64, 16_384, 16_384),
    "small": Case(2, 128, 512, 2_048),
}


def attempt(row: Row, measure: Callable[[], Row]) -> Row:
    """A contender that refuses a call or runs out of memory gets a note, and the rest go on."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch explains at length why a backend does not apply.
            return row | measure()
    except DeviceFault:
        raise
    except (RuntimeError, ValueError, OverflowError, ImportError, AssertionError) as error:
        return row | {"note": str(error).partition("\n")[0][:160]}


def speed(name: str, case: Case, contenders: dict[str, Attention], device: torch.device) -> Iterator[Row]:
    try:
        q, k, v = case.make(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        yield {"shape": name, "backend": "all", "note": "the inputs do not fit this card's memory"}
        return

    def measure(function: Attention) -> Row:
        call = functools.partial(function, q, k, v)
        error = inputs.sampled_error(call(), q, k, v)
        ms = timing.milliseconds(call, device)
        return {"ms": ms, "tops": case.tops(ms), "error": error, "scratch_bytes": timing.scratch_bytes(call, device)}

    for backend, function in contenders.items():
        yield attempt({"shape": name, "backend": backend}, functools.partial(measure, function))


def accuracy(keys: int, contenders: dict[str, Attention], device: torch.device) -> Iterator[Row]:
    def measure(function: Attention, qkv: inputs.Qkv, expected: torch.Tensor) -> Row:
        out = function(*qkv)
        return {"error": inputs.relative_error(out, expected), "worst_row": inputs.worst_row_error(out, expected)}

    for family in inputs.FAMILIES:
        qkv = inputs.make(family, 1024 if device.type == "cuda" else 64, keys, device=device)
        expected = inputs.reference(*qkv)[0]
        for backend, function in contenders.items():
            yield attempt(
                {"family": family, "keys": keys, "backend": backend},
                functools.partial(measure, function, qkv, expected),
            )


def describe(row: Row) -> str:
    start = f"{row.get('shape') or row['family']:<17}{row['backend']:<15}"
    if "note" in row:
        return start + row["note"]
    if "ms" not in row:
        return f"{start}{row['keys']:>8,} keys   error {row['error']:6.2%}   worst row {row['worst_row']:6.2%}"
    scratch = "" if row["scratch_bytes"] is None else f"   scratch {row['scratch_bytes'] / 1e6:5.0f} MB"
    return f"{start}{row['ms']:10.3f} ms {row['tops']:9.4g} TOPS   error {row['error']:6.2%}{scratch}"
