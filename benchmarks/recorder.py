"""What the marker and the flight recorder cost a render: `python benchmarks/recorder.py`.

A block is one attention call at H3's 864x480 size and fifty small launches, which would feel any lock that NVML takes.
Rounds with and without a prompt alternate in ABBA order, so that a warming card favours neither.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
import keel_attention
from keel_attention import safety
from keel_attention.diagnostics import history


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def measure(device: str, rows: int, pairs: int, blocks: int) -> None:
    q, k, v = torch.randn(3, 1, rows, 56, 128, dtype=torch.bfloat16, device=device).transpose(2, 3)
    small = torch.zeros(1024, device=device)

    def render(count: int) -> None:
        for _ in range(count):
            keel_attention.attention(q, k, v, backend="int8")
            for _ in range(50):
                small.add_(1)
        small[0].item()

    def first_launch() -> None:
        safety.note_foreign_int8(q.device.index, "benchmark", ())

    render(blocks)
    plain, recorded, fixed = [], [], []
    for index in range(2 * pairs):
        if index % 4 in (0, 3):
            plain.append(seconds(lambda: render(blocks)))
        else:
            opening = seconds(safety.begin_prompt) + seconds(first_launch)
            recorded.append(seconds(lambda: render(blocks)))
            fixed.append(opening + seconds(safety.end_prompt))

    safety.begin_prompt()
    first_launch()
    cpu = time.process_time()
    time.sleep(2)
    cpu = (time.process_time() - cpu) / 2
    samples = sum(sample["device"] == 0 for sample in history.flight()["samples"])
    safety.end_prompt()

    shares = [100 * (b / a - 1) for a, b in zip(plain, recorded, strict=True)]
    print(f"{blocks} blocks: {statistics.mean(plain):.4f} s plain, {statistics.mean(recorded):.4f} s recorded")
    print(f"running cost: {statistics.mean(shares):+.2f}%, standard error {statistics.stdev(shares) / pairs**0.5:.2f}")
    print(f"fixed cost of a prompt: {1000 * statistics.median(fixed):.1f} ms")
    print(f"recorder's thread: {100 * cpu:.1f}% of one core, {samples / 2:.1f} samples a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rows", type=int, default=30_000)
    parser.add_argument("--pairs", type=int, default=48)
    parser.add_argument("--blocks", type=int, default=15)
    args = parser.parse_args()
    # On the state folder's disk, but apart from the user's own records.
    safety.home().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=safety.home(), ignore_cleanup_errors=True) as home:
        os.environ["KEEL_HOME"] = home
        measure(args.device, args.rows, args.pairs, args.blocks)


if __name__ == "__main__":
    main()
