"""The `bench` command, and the two short comparisons that other parts of Keel show."""

import argparse
import json
import platform
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .. import __version__, safety
from ..call import size_rule
from . import chart, inputs, sparse, suite
from .contenders import contenders, peer_versions
from .suite import SHAPES, Case, Row
from .tuning import tune

Show = Callable[[str], None]

_DEFAULT_SHAPES = ["h3", "h3-window", "flux", "sdxl", "wan-cross", "dim-64"]
_BRIEF = ("keel hopper", "keel portable", "pytorch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", nargs="+", choices=[*SHAPES, "all"], help=f"default: {' '.join(_DEFAULT_SHAPES)}")
    parser.add_argument("--device", help="a GPU's index, or cpu (default: GPU 0 if there is one)")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for keel-bench.json and keel-bench.svg")
    parser.add_argument(
        "--tune", action="store_true", help="time this card instead, and let `auto` choose by the result"
    )
    parser.add_argument(
        "--sparse",
        nargs="?",
        const="",
        metavar="CAPTURE",
        help="draw sparse attention's time against its error instead, on captured attention or a synthetic video",
    )


def run(args: argparse.Namespace) -> int:
    device = _device(args.device)
    if args.tune:
        table = tune(device, lambda done, total: print(f"Tuning: {done} of {total}", end="\r", file=sys.stderr))
        print(json.dumps({"version": 1} | table, indent=2) if args.json else f"\n{table['summary']}")
        return 0

    name, measure = ("keel-bench", _dense) if args.sparse is None else ("keel-sparse", _sparse)
    data, picture = args.output / f"{name}.json", args.output / f"{name}.svg"
    args.output.mkdir(parents=True, exist_ok=True)
    data.touch()  # A folder that cannot be written should fail now, not after the benchmark.
    result, stream = describe_machine(device), sys.stderr if args.json else sys.stdout
    print(f"{result['device']}, torch {result['torch']}", file=stream)
    with safety.recording("bench"):
        drawing = measure(args, device, result, lambda line: print(line, file=stream, flush=True))
    text = json.dumps(result, indent=2)
    data.write_text(text + "\n", encoding="utf-8")
    picture.write_text(drawing, encoding="utf-8")
    print(text if args.json else f"Wrote {data} and {picture}")
    return 0


def _shown(rows: Iterable[Row], describe: Callable[[Row], str], show: Show) -> Iterator[Row]:
    for row in rows:
        show(describe(row))
        yield row


def _dense(args: argparse.Namespace, device: torch.device, result: Row, show: Show) -> str:
    """Adds its rows to `result`, and gives their chart."""
    on_gpu, field = device.type == "cuda", contenders(device)
    shapes = args.shapes or (_DEFAULT_SHAPES if on_gpu else ["small"])
    names = [name for name in SHAPES if name != "small"] if "all" in shapes else shapes
    speed = (row for name in names for row in suite.speed(name, SHAPES[name], field, device))
    result["speed"] = list(_shown(speed, suite.describe, show))
    del field["keel auto"]
    result["accuracy"] = list(_shown(suite.accuracy(30_000 if on_gpu else 2_048, field, device), suite.describe, show))
    return chart.draw(result["device"], result["speed"], result["accuracy"])


def _sparse(args: argparse.Namespace, device: torch.device, result: Row, show: Show) -> str:
    if args.sparse:
        qkv, scale = sparse.load_capture(Path(args.sparse), device), sparse.CAPTURE_SCALE
    else:
        rows, heads, dim = (30_000, 56, 128) if device.type == "cuda" else (4_096, 1, 32)
        qkv, scale = inputs.make("video", rows, rows, heads, dim, device=device), None
    result["input"] = "captured" if args.sparse else "synthetic"
    result["sparse"] = list(_shown(sparse.sweep(qkv, scale), sparse.describe, show))
    return chart.draw_curves(result["device"], result["sparse"])


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Holds no user name or path."""
    on_gpu = device.type == "cuda"
    return {
        "version": 1,
        "keel": __version__,
        "device": torch.cuda.get_device_name(device) if on_gpu else "CPU",
        "capability": "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if on_gpu else None,
        "system": platform.system(),
        "torch": str(torch.__version__),
        "peers": peer_versions(),
        "size_rule": size_rule.table(device.index) if on_gpu else None,
    }


def quick_comparison(device: torch.device) -> list[Row]:
    """Each backend's time and error on a short video's worth of rows. Takes a few seconds.

    It is not recorded, so that the report beside it still shows the last render.
    """
    case = Case(8, 128, 8_192, 8_192) if device.type == "cuda" else SHAPES["small"]
    return list(suite.speed("quick", case, contenders(device), device))


def first_run() -> None:
    """Runs attention with H3's 56 heads of 128 on the best device, beside PyTorch's."""
    device = _device(None)
    on_gpu = device.type == "cuda"
    case = Case(56, 128, *((8_192, 8_192) if on_gpu else (128, 1_024)))
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU, with the C++ reference of the kernels"
    print(f"Attention on 56 heads of 128, {case.queries:,} queries and {case.keys:,} keys, on {where}:")
    field = {name: function for name, function in contenders(device).items() if name in _BRIEF}
    for row in suite.speed("H3", case, field, device):
        print(suite.describe(row), flush=True)


def _device(name: str | None) -> torch.device:
    count = torch.cuda.device_count()
    if name == "cpu" or (name is None and count == 0):
        return torch.device("cpu")
    if name is not None and name not in map(str, range(count)):
        raise ValueError(f"there is no GPU {name}: torch sees {count}")
    return torch.device("cuda", int(name or 0))
