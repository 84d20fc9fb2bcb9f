"""Launches every kernel that the card runs on small, awkward inputs.

It is for `compute-sanitizer --tool memcheck` and `--tool racecheck`. Run it with
PYTORCH_NO_CUDA_MEMORY_CACHING=1, so that each tensor ends where its allocation does. Arguments name the kernels
to run; the default is all.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from keel_attention import BlockMask, Sparse, attention, audit, native, safety
from keel_attention.backends.int8 import plan
from keel_attention.bench import inputs


def check(kernel: dict[str, Any], queries: int, keys: int, dim: int, mask: torch.Tensor | None, heads: int = 1) -> None:
    q, k, v = inputs.make("gaussian", queries, keys, heads=heads, dim=dim)
    k[:, :, 130] *= 3
    v[:, :, 300] *= 40
    backend = "precise" if kernel["precise"] else "int8"
    run = functools.partial(attention, return_lse=True, backend=backend, kernel=kernel["name"])
    # Not exact attention: with one huge value and so few queries, INT8's own error is 2 to 5% by the draw.
    expected, _ = run(q, k, v, attn_mask=mask)
    out, _ = run(q.cuda(), k.cuda(), v.cuda(), attn_mask=None if mask is None else mask.cuda())
    if not (distance := inputs.relative_error(out.cpu(), expected.double())) < 0.015:
        raise SystemExit(f"{kernel['name']} is {distance:.1%} from the CPU reference")


def check_sparse(
    kernel: dict[str, Any], queries: int, keys: int, dim: int, mask: torch.Tensor | None, sparse: Sparse
) -> None:
    q, k, v = inputs.make("video", queries, keys, heads=2, dim=dim)
    k, v = k[:, :1], v[:, :1]
    k[:, :, 130] *= 3
    v[:, :, 300] *= 40
    q[:, :, :30] += 3  # So that K is rounded with error feedback.
    with audit() as calls:
        out, _ = attention(
            *(x.cuda() for x in (q[:, [0, 0]], k, v)),
            attn_mask=None if mask is None else mask.cuda(),
            return_lse=True,
            backend="int8",
            kernel=kernel["name"],
            sparse=sparse,
        )
    error = inputs.relative_error(out[:, :1, ::7].cpu(), inputs.reference(q[:, :1, ::7], k, v, mask)[0])
    if calls[0].kernel != kernel["name"] or not error <= 0.02 + 2 * calls[0].error:
        raise SystemExit(f"{kernel['name']} is wrong by {error:.1%}: {calls[0]}")


def check_blocks(kernel: dict[str, Any], dim: int, size: int, mask: torch.Tensor | None) -> None:
    qkv = inputs.make("gaussian", 201, 2200, heads=2, dim=dim)
    keep = torch.rand(1, 2, -(-201 // size), -(-2200 // size)) < 0.3
    run: Callable[..., Any] = functools.partial(attention, backend="int8", kernel=kernel["name"])
    expected = run(*qkv, attn_mask=mask, sparse=BlockMask(keep, size))
    out = run(
        *(x.cuda() for x in qkv), attn_mask=None if mask is None else mask.cuda(), sparse=BlockMask(keep.cuda(), size)
    )
    if not (distance := inputs.relative_error(out.cpu(), expected.double())) < 0.015:
        raise SystemExit(f"{kernel['name']} is {distance:.1%} from the CPU reference")


def runs_here(kernel: dict[str, Any]) -> bool:
    module = native.load()
    problem = module.Problem(
        (1, 1, 1, 4096, 4096, kernel["dim"]),
        exact_rows=[] if kernel["sparse"] else None,
        block_size=64 * kernel["blocks"],
    )
    try:
        module.Plan(problem, module.Options(kernel["precise"], kernel["name"]), native.card(0))
    except module.Unsupported:
        return False
    return True


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {kernel["name"] for kernel in native.load().kernels()}:
        sys.exit(f"no such kernel: {', '.join(sorted(unknown))}")
    torch.manual_seed(0)
    plan.FEWEST_SPARSE_ROWS = 0  # A sparse call of the usual length takes racecheck minutes.
    with safety.unguarded():  # The self-test's child would only repeat this work under the sanitizer.
        for kernel in filter(runs_here, native.load().kernels()):
            if sys.argv[1:] and kernel["name"] not in sys.argv[1:]:
                continue
            if kernel["blocks"]:
                check_blocks(kernel, kernel["dim"], 64, None)
                check_blocks(kernel, kernel["dim"] - 3, 128, torch.arange(2200) % 500 > 150)
                print(kernel["name"], "ran", flush=True)
                continue
            if kernel["sparse"]:
                check_sparse(kernel, 259, 4301, kernel["dim"], None, Sparse(tolerance=0.1))
                check_sparse(kernel, 1601, 700, kernel["dim"] - 3, torch.rand(700) < 0.8, Sparse(None, 0.2, [(5, 200)]))
                print(kernel["name"], "ran", flush=True)
                continue
            dense, per_key = (
                torch.rand(rows, keys) < 0.8 if kernel["masked"] else None for rows, keys in ((201, 700), (1, 2100))
            )
            if per_key is not None:
                per_key[:, 512:900] = False
            check(kernel, 201, 700, kernel["dim"], dense)
            check(kernel, 7, 2100, kernel["dim"] - 3, per_key)  # Unaligned, and split over its keys.
            if kernel["masked"]:
                check(kernel, 40, 700, kernel["dim"], torch.rand(700) / 2)  # A bias that is folded into V.
            if kernel["name"] == "hopper_64":
                check(kernel, 40, 512, kernel["dim"], None, heads=140)  # Packed beside attention.
            print(kernel["name"], "ran", flush=True)
