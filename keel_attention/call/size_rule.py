"""How `auto` chooses between INT8 and PyTorch on a card: by a built-in rule, or one fitted to its own timings."""

import functools
import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .. import command_line, native
from ..errors import Unsupported
from ..safety.state import home

_VERSION = 1
_FIELDS = ("heads", "dim", "queries", "keys", "int8_ms", "pytorch_ms")
_TABLE_HEADS = 24
UNREADABLE = (OSError, ValueError, TypeError, KeyError, RuntimeError)

# As the native SpeedModel takes it: the shape, then the microseconds in INT8 and on PyTorch.
Timing = tuple[tuple[int, ...], float, float]


class Rule(NamedTuple):
    model: Any  # The native SpeedModel.
    kernel: str  # The one to prefer, or empty.
    source: str


@functools.cache
def rule(device: int) -> Rule:
    """Read once for each process. Raises Unsupported if the card runs no kernel."""
    card = native.card(device)
    try:
        kernel, timings = read(path(device))
        return Rule(native.load().SpeedModel(card, kernel, timings), kernel, "tuned on this card")
    except FileNotFoundError:
        pass
    except UNREADABLE as error:
        reason = str(error).partition("\n")[0]
        logging.getLogger("keel").warning(
            "Keel ignores %s (%s). Tune again with %s", path(device), reason, command_line("bench", "--tune")
        )
    source = "measured on an H100" if card.capability == 90 else "reasoned, not measured"
    return Rule(native.load().SpeedModel(card, "", []), "", source)


def path(device: int) -> Path:
    return home() / "tuning" / f"{native.card(device).uuid}.json"


def store(device: int, kernel: str, timings: Sequence[Sequence[float]]) -> None:
    """Each timing is (heads, dim, queries, keys, INT8 ms, PyTorch ms). All are kept, for later Keels to refit."""
    write(path(device), kernel, timings)
    rule.cache_clear()


def write(file: Path, kernel: str, timings: Sequence[Sequence[float]]) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = [dict(zip(_FIELDS, timing, strict=True)) for timing in timings]
    draft = file.with_suffix(".new")
    draft.write_text(json.dumps({"version": _VERSION, "kernel": kernel, "timings": rows}), encoding="utf-8")
    draft.replace(file)


def table(device: int) -> dict[str, Any]:
    """For each head size, the length from which `auto` runs self-attention with 24 heads in INT8."""
    try:
        model, kernel, source = rule(device)
        lengths = [512 * step for step in range(128, 0, -1)]
        fewest: dict[str, int | None] = {}
        for dim in (64, 128, 256):
            fewest[str(dim)] = None
            for rows in lengths:
                if model.objection((1, _TABLE_HEADS, _TABLE_HEADS, rows, rows, dim)):
                    break
                fewest[str(dim)] = rows
    except (Unsupported, RuntimeError) as reason:
        return {"summary": f"always PyTorch: {reason}"}
    starts = ", ".join(
        f"{f'from {rows:,} rows' if rows else 'never'} at head size {dim}" for dim, rows in fewest.items()
    )
    summary = f"{source}; with {_TABLE_HEADS} heads, INT8 {starts}" + (f"; fastest kernel {kernel}" if kernel else "")
    return {"source": source, "kernel": kernel or None, "int8_from_rows": fewest, "summary": summary}


def read(file: Path) -> tuple[str, list[Timing]]:
    """The kernel and the timings that `write` wrote. Raises one of UNREADABLE."""
    stored = json.loads(file.read_bytes())
    if stored["version"] != _VERSION:
        raise ValueError(f"its version is {stored['version']!r}, and this Keel reads {_VERSION}")
    timings: list[Timing] = []
    for row in stored["timings"]:
        *sizes, int8, pytorch = values = [row[field] for field in _FIELDS]
        if not all(isinstance(value, (int, float)) and 0 < value < math.inf for value in values):
            raise ValueError(f"a timing holds something other than a positive number: {values}")
        heads, dim, queries, keys = map(math.ceil, sizes)
        timings.append(((1, heads, heads, queries, keys, dim), 1e3 * int8, 1e3 * pytorch))
    return stored["kernel"], timings
