"""Sparse attention's targets, each a ratio within this one run: `python benchmarks/sparse.py CAPTURE [section ...]`.

CAPTURE is a folder from `trained_video.py capture`. The targets are set for an H100, and for the portable kernel unless
they say otherwise. It exits with 1 if one is missed.
"""

import argparse
import functools
import itertools
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.targets import GPU, can_run, finish, kernel_milliseconds, ms, verdict
from keel_attention import Sparse, attention, audit
from keel_attention.bench import chart, sparse, timing
from keel_attention.bench.contenders import contenders
from keel_attention.bench.suite import SHAPES, Case, Row

KERNELS = ("portable", "portable_128", "hopper")  # With TMA, with cp.async, and Hopper's own.
SPEED_UPS = {(18_432, 0.05): 2.7, (18_432, 0.1): 3.6, (32_768, 0.05): 3.7}  # Over dense, by rows and tolerance.
INT8: Callable[..., Any] = functools.partial(attention, backend="int8")


def time_at(error: float, curve: list[Row]) -> float:
    """Interpolated along a curve that is in order of error. Past its end, its last time."""
    for low, high in itertools.pairwise(curve):
        if error <= high["error"]:
            return float(low["ms"] + (high["ms"] - low["ms"]) * (error - low["error"]) / (high["error"] - low["error"]))
    return float(curve[-1]["ms"])


def curves(args: argparse.Namespace) -> None:
    rows = []
    qkv = sparse.load_capture(args.capture, GPU)
    for row in sparse.sweep(qkv, sparse.CAPTURE_SCALE):
        print(f"       {sparse.describe(row)}", flush=True)
        rows.append(row)
    (args.output / "keel-sparse.json").write_text(json.dumps(rows, indent=2), encoding="utf-8")
    (args.output / "keel-sparse.svg").write_text(chart.draw_curves(torch.cuda.get_device_name(GPU), rows), "utf-8")

    ours, hopper, peers = (
        {row["setting"]: row for row in rows if row["backend"] == backend and "ms" in row}
        for backend in ("keel portable", "keel hopper", sparse.SPARK)
    )
    for tolerance, density in ((0.05, 0.15), (0.1, 0.06)):
        row = ours[f"tolerance {tolerance}"]
        least = SPEED_UPS.get((qkv[0].shape[2], tolerance), -math.inf)
        verdict(f"tolerance {tolerance} over dense", ours["dense"]["ms"] / row["ms"], least)
        verdict("  its density", row["density"], most=density)
    ran = {row["backend"] for row in rows if "ms" in row}
    if can_run("Hopper's time over portable's", ran, "keel hopper"):
        verdict(
            "Hopper's time over portable's, at worst", max(hopper[at]["ms"] / ours[at]["ms"] for at in ours), most=1
        )
    if can_run("the target against Spark", ran, sparse.SPARK):
        curve = sorted(ours.values(), key=lambda row: row["error"])
        for setting, row in peers.items():
            ratio = row["ms"] / time_at(row["error"], curve)
            verdict(f"Spark's time at {setting} over ours at its error", ratio, 2.1 if setting == "keep 0.2" else 1)


def errors(args: argparse.Namespace) -> None:
    """Every head of the capture, 8 at a time, against the same call with every tile kept."""
    found = {int(path.stem[-2:]) for path in args.capture.glob("layer-*.pt")}
    heads = len(torch.load(args.capture / f"layer-{min(found):02}.pt", weights_only=True)["q"])
    groups = [(range(first, 24, 3), head) for first in range(3) if first in found for head in range(heads)]
    for kernel, tolerance in itertools.product(("portable", None), (0.03, 0.05, 0.1, 0.15)):
        run = functools.partial(INT8, scale=sparse.CAPTURE_SCALE, kernel=kernel)
        truths, estimates, densities = [], [], []
        for layers, head in groups:
            qkv = [x[:, :8] for x in sparse.load_capture(args.capture, GPU, layers, head)]
            with audit() as calls:
                out = run(*qkv, sparse=Sparse(tolerance=tolerance))
            truths.append(sparse.head_errors(out, run(*qkv, sparse=Sparse(density=1))).cpu())
            estimates.append(torch.tensor(calls[0].head_errors))
            densities.append(calls[0].density)
        truth, estimate = torch.stack(truths), torch.stack(estimates)
        what = f"{calls[0].kernel}, {truth.numel()} heads at {tolerance}, density {sum(densities) / len(groups):.3f}"
        by_call, estimated = truth.square().mean(1).sqrt(), estimate.square().mean(1).sqrt()
        verdict(f"{what}: the worst call's error over it", float(by_call.max()) / tolerance, most=1.15)
        verdict("  the worst head's", float(truth.max()) / tolerance, most=1.5 if tolerance >= 0.05 else math.inf)
        verdict("  the worst call's estimate is off by", float((estimated / by_call - 1).abs().max()), most=0.25)
        print(f"         the worst head's: {float((estimate / truth - 1).nan_to_num().abs().max()):.3g}")


def noise(_args: argparse.Namespace) -> None:
    qkv, setting = SHAPES["h3"].make(GPU), Sparse(tolerance=0.05)
    for kernel in KERNELS:
        if kernel == "hopper" and not can_run("noise, keel hopper", contenders(GPU), "keel hopper"):
            continue
        with audit() as calls:
            INT8(*qkv, kernel=kernel, sparse=setting)
        dense, taken = (ms(INT8, *qkv, kernel=kernel, sparse=each) for each in (None, setting))
        what = f"{calls[0].kernel} on h3's noise, density {calls[0].density:.3f}, {taken:.1f} ms over dense {dense:.1f}"
        verdict(what, taken / dense, most=math.inf if kernel == "hopper" else 1.15)


def long(_args: argparse.Namespace) -> None:
    for rows in (110_000, 314_437):
        qkv, setting = Case(56, 128, rows, rows).make(GPU), Sparse(density=0.1)
        dense = ms(INT8, *qkv, kernel="portable")
        portable, fastest = (ms(INT8, *qkv, kernel=kernel, sparse=setting) for kernel in ("portable", None))
        verdict(f"{rows:,} rows at density 0.1, {portable:.0f} ms, over dense {dense:.0f} ms", dense / portable, 5)
        verdict(f"  the card's best kernel, {fastest:.0f} ms, over portable", fastest / portable, most=1.02)
    qkv = Case(56, 128, 335_000, 335_000).make(GPU)
    scratch = timing.scratch_bytes(functools.partial(INT8, *qkv, kernel="portable", sparse=setting), GPU) or 0
    verdict("scratch at 335,000 rows, MiB", scratch / 2**20, most=256)


def stages(args: argparse.Namespace) -> None:
    trained = functools.partial(INT8, scale=sparse.CAPTURE_SCALE, kernel="portable", sparse=Sparse(tolerance=0.1))
    fixed = functools.partial(INT8, kernel="portable", sparse=Sparse(density=0.1))
    for name, times in (
        ("trained at 0.1", kernel_milliseconds(trained, *sparse.load_capture(args.capture, GPU))),
        ("110,000 rows", kernel_milliseconds(fixed, *Case(56, 128, 110_000, 110_000).make(GPU), calls=1)),
    ):
        print(f"       {name}, ms: " + ", ".join(f"{kernel[5:]} {spent:.3f}" for kernel, spent in times.items()))


# The profiler slows every later launch, so it comes last.
SECTIONS = {section.__name__: section for section in (curves, errors, noise, long, stages)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", type=Path)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for keel-sparse.json and .svg")
    arguments = parser.parse_args()
    finish(parser, arguments.sections, {name: functools.partial(run, arguments) for name, run in SECTIONS.items()})
