"""Fits the H100's size rule to timings, and prints its tables for native/runtime/plan/speed_model.cpp.

That needs no GPU. With --time, an H100 first makes the timings anew, in about a minute.
"""

import argparse
import itertools
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from keel_attention import native
from keel_attention.bench import tuning
from keel_attention.bench.suite import Case
from keel_attention.call import size_rule

H100 = (90, 132, 1_980_000, 232_448)  # Capability, multiprocessors, kHz and shared bytes of the SXM card.
DIMS = (64, 128, 256)
TILE = 128


def cases() -> list[Case]:
    """Those of `bench --tune`, very few queries, and other waves, the last also with keys one short of whole tiles."""
    few = itertools.product((16, 40), DIMS, (16, 64), (2048, 8192, 24_576))
    uneven = itertools.product((16, 40), DIMS, (600, 1400, 3100, 7000), (1280, 2816, 6400))
    pairs = [(*sizes, keys - short) for *sizes, keys in uneven for short in (0, 1)]
    return [*tuning.CASES, *itertools.starmap(Case, [*few, *pairs])]


def time_card(file: Path) -> None:
    kernel, timings = tuning.measure(torch.device("cuda", 0), cases(), lambda done, total: None)
    size_rule.write(file, kernel, [[round(number, 5) for number in timing] for timing in timings])


def ragged_penalty(timings: list[size_rule.Timing], dim: int) -> str:
    """PyTorch's time with one key fewer than fills whole tiles, over its time with that key."""
    times = {shape: pytorch for shape, _, pytorch in timings if shape[5] == dim}
    fuller = {shape: (*shape[:4], shape[4] + 1, dim) for shape in times}
    ratios = [times[shape] / times[full] for shape, full in fuller.items() if full in times]
    return f"{statistics.median(ratios):.3g}" if ratios else "not timed"


def misses(model: Any, timings: list[size_rule.Timing]) -> int:
    """Shapes on which the model's choice took 5% and 10 microseconds longer than the other path."""
    count = 0
    for shape, int8, pytorch in timings:
        chosen, best = pytorch if model.objection(shape) else int8, min(int8, pytorch)
        count += chosen > max(1.05 * best, best + 10)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=Path(__file__).with_name("h100_timings.json"))
    parser.add_argument("--time", action="store_true", help="time GPU 0, and replace the file")
    arguments = parser.parse_args()
    file = arguments.file
    if arguments.time:
        if not torch.cuda.is_available() or torch.cuda.get_device_capability(0) != (9, 0):
            parser.error("--time needs an H100")
        time_card(file)
    elif not file.exists():
        parser.error(f"there is no {file}: make it with --time on an H100, or name a file that `bench --tune` stored")
    module = native.load()
    card = module.Card(*H100)
    try:
        kernel, timings = size_rule.read(file)
        refitted = module.SpeedModel(card, kernel, [timing for timing in timings if timing[0][4] % TILE == 0])
    except size_rule.UNREADABLE as error:
        parser.error(f"{file} is not what `bench --tune` stores: {error}")
    built_in = module.SpeedModel(card, "", [])

    for dim, new, old in zip(DIMS, refitted.weights, built_in.weights, strict=True):
        int8, pytorch = (", ".join(f"{round(each, 9):.3g}" for each in terms) for terms in (new.int8, new.pytorch))
        print(f"{{{{{int8}}}, {{{pytorch}}}}},  // {dim}{': not timed' if new.int8 == old.int8 else ''}")
    print(f"{{{', '.join(ragged_penalty(timings, dim) for dim in DIMS)}}}  // kH100RaggedPenalty")
    free = [timing for timing in timings if timing[0][4] >= module.FEWEST_KEYS]  # Below it, speed does not decide.
    for name, model in (("built-in", built_in), ("refitted", refitted)):
        print(f"The {name} rule picks the slower path on {misses(model, free)} of {len(free)} shapes.")


if __name__ == "__main__":
    main()
