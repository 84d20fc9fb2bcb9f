"""Keel's speed targets, each a ratio within this one run: `python benchmarks/targets.py [section ...]`.

The targets are set for an H100. It exits with 1 if one is missed. Those that need a peer or a kernel that is not here
are listed as "not run".
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.profiler import ProfilerActivity, profile

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.racing import race
from keel_attention import BlockMask, attention
from keel_attention.bench import inputs, suite, timing
from keel_attention.bench.contenders import contenders
from keel_attention.bench.suite import SHAPES, Case

GPU = torch.device("cuda", 0)
INT8 = functools.partial(attention, backend="int8")
PEERS = ("cuDNN", "comfy-kitchen", "SageAttention")
SPEED_TARGETS = [
    *((shape, "keel portable", ("comfy-kitchen",), 1.25) for shape in ("h3", "h3-window", "wan-720p")),
    ("h3-limit", "keel portable", ("comfy-kitchen",), 2),
    *((shape, "keel hopper", ("SageAttention",), 1.2) for shape in ("h3", "wan-720p")),
    *((shape, "keel hopper", PEERS, 1.15) for shape in ("h3-window", "flux", "dim-64")),
    ("h3", "keel precise", ("cuDNN",), 1 / 1.15),
    ("h3-limit", "keel hopper", ("cuDNN",), 1),
    ("h3-limit", "keel portable", ("cuDNN",), 8.2 / 10),
]
missed: list[str] = []


def verdict(what: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
    target = f"at least {least:.3g}" if least > -math.inf else f"at most {most:g}" if most < math.inf else "no target"
    met = least <= value <= most
    print(f"{'met   ' if met else 'MISSED'} {what}: {value:.3g} ({target})", flush=True)
    if not met:
        missed.append(what)


def can_run(what: str, field: Container[str], *needed: str) -> bool:
    if absent := [name for name in needed if name not in field]:
        print(f"not run {what}: it needs {' and '.join(absent)}", flush=True)
    return not absent


def finish(parser: argparse.ArgumentParser, names: list[str], sections: Mapping[str, Callable[[], None]]) -> NoReturn:
    """Runs the named sections, or all, and exits."""
    if unknown := set(names) - set(sections):
        parser.error(f"no such section: {', '.join(sorted(unknown))}")
    if not torch.cuda.is_available():
        parser.error("this needs a CUDA GPU")
    print(torch.cuda.get_device_name(GPU), "torch", torch.__version__)
    for name, section in sections.items():
        if name in names or not names:
            section()
    sys.exit(f"{len(missed)} missed" if missed else 0)


def ms(function: Callable[..., object], *tensors: torch.Tensor, seconds: float = 0.15, **options: Any) -> float:
    return timing.milliseconds(functools.partial(function, *tensors, **options), GPU, seconds)


def speed() -> None:
    field = contenders(GPU)
    for shape, ours, peers, least in SPEED_TARGETS:
        if not can_run(f"{shape}, {ours}", field, ours, *peers):
            continue
        qkv = SHAPES[shape].make(GPU)
        own, best = ms(field[ours], *qkv), min(ms(field[peer], *qkv) for peer in peers)
        verdict(f"{shape}, {ours} {own:.3f} ms over {' and '.join(peers)} {best:.3f} ms", best / own, least)


def masks() -> None:
    case = SHAPES["h3-window"]
    qkv = case.make(GPU)
    key, query = torch.arange(case.keys, device=GPU), torch.arange(case.queries, device=GPU)[:, None]
    forms = {
        "last 500 keys hidden": (key < case.keys - 500, 1.1),
        "fading key bias": (torch.linspace(0, math.log(1e-4), case.keys, device=GPU).bfloat16(), 1.1),
        "band of 26%": ((key - query * (case.keys / case.queries)).abs() < 0.14 * case.keys, 0.6),
        "random scores hidden": (torch.rand(case.queries, case.keys, device=GPU) < 0.5, None),
    }
    field = contenders(GPU)
    for name in ("keel hopper", "keel portable", "pytorch", "comfy-kitchen"):
        if not can_run(f"masks, {name}", field, name):
            continue
        plain = ms(field[name], *qkv, seconds=0.05)
        for form, (mask, most) in forms.items():
            masked = ms(field[name], *qkv, attn_mask=mask.view(1, 1, -1, case.keys), seconds=0.05)
            what = f"{name}, {form}, {masked:.2f} ms over unmasked {plain:.2f} ms"
            if most and name.startswith("keel"):
                verdict(what, masked / plain, most=most)
            else:
                print(f"       {what}: {masked / plain:.3g}")


def blocks() -> None:
    qkv = Case(56, 128, 32_256, 32_256).make(GPU)
    for kernel in ("portable", "portable_128"):
        dense = ms(attention, *qkv, backend="int8", kernel=kernel)
        for size, share in ((64, 0.2), (64, 0.1), (128, 0.2), (64, 1)):
            mask = BlockMask(torch.rand(1, 56, 32_256 // size, 32_256 // size, device=GPU) < share, size)
            taken = ms(attention, *qkv, backend="int8", kernel=kernel, sparse=mask)
            what = f"{kernel}, dense {dense:.1f} ms over {taken:.1f} with {share:.0%} of the blocks of {size}"
            verdict(what, dense / taken, 2.6 if (kernel, size, share) == ("portable", 64, 0.2) else -math.inf)


def uneven() -> None:
    """The slowest inputs: every tile needs a scale for each key, a gain for each value, or both."""
    found = contenders(GPU)
    field = {name: found[name] for name in ("keel hopper", "keel portable") if can_run(f"uneven, {name}", found, name)}
    even = SHAPES["h3"].make(GPU)
    for name, enlarged in (("keys", [1]), ("values", [2]), ("keys and values", [1, 2])):
        qkv = [x.clone() for x in even]
        for which in enlarged:
            qkv[which][:, :, ::128] *= 4
        for backend, function in field.items():
            plain, slow = race([functools.partial(function, *each) for each in (even, qkv)], GPU, rounds=3)
            what = f"{backend}, h3 with uneven {name}, {slow:.1f} ms over even {plain:.1f} ms"
            verdict(what, slow / plain, most=1.2 if backend == "keel portable" else math.inf)


def long() -> None:
    short, whole = SHAPES["h3"], Case(56, 128, 314_437, 314_437)
    qkv = short.make(GPU)
    rate = short.tops(ms(attention, *qkv, backend="int8", seconds=2.5))
    fused = torch.randn(1, whole.keys, 3, whole.heads, whole.dim, dtype=torch.bfloat16, device=GPU)
    q, k, v = (part.transpose(1, 2) for part in fused.unbind(2))
    torch.cuda.synchronize()
    start = time.perf_counter()
    out = attention(q, k, v, backend="int8")
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    verdict(f"314,437 rows in {seconds:.2f} s over h3's {rate:.0f} TOPS", whole.tops(1e3 * seconds) / rate, 0.95)
    verdict("its error in sampled rows, %", 100 * inputs.sampled_error(out, q, k, v), most=1.9)


def overheads() -> None:
    short = Case(2, 128, 128, 128).make(GPU)
    verdict("host time of a call, microseconds", host_microseconds(INT8, *short), most=30)
    print(f"       PyTorch's own: {host_microseconds(scaled_dot_product_attention, *short):.3g}")
    print(f"       flux, which takes two launches more: {host_microseconds(INT8, *SHAPES['flux'].make(GPU)):.3g}")

    source = torch.randn(1 << 28, device=GPU)
    copy_rate = 2 * source.nbytes / ms(torch.empty_like(source).copy_, source)
    for shape in ("h3", "h3-window", "h3-limit", "flux"):
        q, k, v = SHAPES[shape].make(GPU)
        times = kernel_milliseconds(INT8, q, k, v)
        print(f"       {shape}: " + ", ".join(f"{name} {spent:.3f} ms" for name, spent in times.items()))
        rate = 1.5 * (k.nbytes + v.nbytes) / times["keel_pack_128"]
        verdict(f"{shape}, quantising over a copy's {copy_rate / 1e9:.2f} TB/s", rate / copy_rate, 0.8)


def kernel_milliseconds(function: Callable[..., object], *tensors: torch.Tensor, calls: int = 5) -> dict[str, float]:
    """What each kernel adds to a call. Launches overlap, so each counts from the end of the one ahead of it."""
    function(*tensors)
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        torch.cuda._sleep(10_000_000)  # Lets the host get ahead.
        for _ in range(calls):
            function(*tensors)
        torch.cuda.synchronize()
    launches = sorted(
        (event.time_range.start, event.time_range.end, event.name)
        for event in trace.events()
        if event.name.startswith("keel")
    )
    times: dict[str, float] = defaultdict(float)
    reached = launches[0][0]
    for _, end, name in launches:
        times[name] += max(end - reached, 0) / 1e3 / calls
        reached = max(reached, end)
    return times


def host_microseconds(function: Callable[..., object], *tensors: torch.Tensor) -> float:
    """The median of 1,000 calls, in runs so short that the launch queue never fills."""
    spent = []
    for index in range(1000):
        if index % 100 == 0:
            torch.cuda.synchronize()
        start = time.perf_counter()
        function(*tensors)
        spent.append(time.perf_counter() - start)
    return 1e6 * statistics.median(spent)


def auto() -> None:
    lengths = (16, 128, 512, 1024, 2048, 4096, 8192, 16_384, 32_768)
    sweep = [Case(24, dim, *pair) for dim in (64, 128) for pair in itertools.product(lengths, lengths)]
    ragged = itertools.product((12, 32, 56), (64, 128), (700, 1500, 2500, 6000), (1200, 3000, 5000, 12_000))
    cases = [*SHAPES.values(), *sweep, *itertools.starmap(Case, ragged)]
    behind = {"Keel's own backends": 0, "those and a bare PyTorch call": 0}
    for case in cases:
        qkv = case.make(GPU)
        backends = ("auto", "pytorch", "int8") if case.keys >= 1024 else ("auto", "pytorch")
        paths: list[Callable[..., object]] = [functools.partial(attention, backend=backend) for backend in backends]
        paths.append(scaled_dot_product_attention)
        chosen, *others, bare = race([functools.partial(path, *qkv) for path in paths], GPU)
        for against, best in zip(behind, (min(others), min(*others, bare)), strict=True):
            behind[against] += chosen > max(1.05 * best, best + 0.01)
        if chosen > max(1.05 * best, best + 0.01):
            print(f"       {case}: auto {chosen:.3f} ms, best {min(others):.3f} ms, bare PyTorch {bare:.3f} ms")
    for against, count in behind.items():
        verdict(f"shapes of {len(cases)} where auto is 5% and 10 microseconds behind {against}", count, most=0)


def accuracy() -> None:
    field = {name: function for name, function in contenders(GPU).items() if name not in ("keel auto", "pytorch")}
    for keys in (30_000, 299_520):
        for row in suite.accuracy(keys, field, GPU):
            print(f"       {suite.describe(row)}")


# The profiler slows every later launch, so it comes last.
SECTIONS = {section.__name__: section for section in (speed, masks, blocks, uneven, long, auto, accuracy, overheads)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    finish(parser, parser.parse_args().sections, SECTIONS)
