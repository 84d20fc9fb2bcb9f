"""Time against error for sparse attention: Keel's at each tolerance, and comfy-kitchen's Spark at each share kept."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..api import attention
from ..call.audit import audit
from ..call.sparsity import Sparse
from ..safety import safe_mode_reason
from . import inputs, timing
from .suite import Row, attempt

TOLERANCES = (0.03, 0.05, 0.07, 0.1, 0.15, 0.25)
CAPTURE_SCALE = 0.125
TRAINED_LAYERS = range(2, 24, 3)
SPARK = "Spark, order given"
SPARK_KEEPS = (0.1, 0.2, 0.4)  # ComfyUI's node starts at 0.2.
_H3_HEADS = 56


def load_capture(folder: Path, device: torch.device, layers: range = TRAINED_LAYERS, head: int = 0) -> inputs.Qkv:
    """One head of each layer that benchmarks/trained_video.py saved, repeated and widened to H3's 56 heads of 128.

    The map is orthonormal, so attention at `CAPTURE_SCALE` is unchanged.
    """
    saved = [torch.load(folder / f"layer-{layer:02}.pt", weights_only=True) for layer in layers]
    noise = torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
    wider = torch.linalg.qr(noise)[0][: saved[0]["q"].shape[2]].to(device)
    by_row = (torch.stack([layer[name][head] for layer in saved], 1).to(device) for name in "qkv")
    repeats = -(-_H3_HEADS // len(saved))
    q, k, v = ((x.float() @ wider).bfloat16().repeat(1, 1, repeats, 1).transpose(1, 2) for x in by_row)
    return q, k, v


def head_errors(result: Tensor, expected: Tensor) -> Tensor:
    """The relative L2 distance of each head."""
    pairs = zip(result.flatten(0, 1), expected.flatten(0, 1), strict=True)
    return torch.stack([(ours.float() - theirs.float()).norm() / theirs.float().norm() for ours, theirs in pairs])


def root_mean_square(errors: Tensor) -> float:
    return float(errors.square().mean().sqrt())


def sweep(qkv: inputs.Qkv, scale: float | None = None) -> Iterator[Row]:
    """A row for each contender and setting. Its error is the root mean square of the heads', against PyTorch's."""
    device = qkv[0].device
    exact = attention(*qkv, scale=scale, backend="pytorch")

    def measure(call: Callable[[], Tensor]) -> Row:
        with audit() as audited:
            errors = head_errors(call(), exact)
        row = {"error": root_mean_square(errors), "worst_head": float(errors.max())}
        row |= {"density": audited[0].density, "estimate": audited[0].error} if audited else {}
        seconds = 0.05 if device.type == "cuda" else 0
        return row | {
            "ms": timing.milliseconds(call, device, seconds),
            "scratch_bytes": timing.scratch_bytes(call, device),
        }

    def spark(keep: float) -> Row:
        """Its grouping is left out of the time: nearly all of that is `torch.linalg.eigh`, which may get faster."""
        kitchen = importlib.import_module("comfy_kitchen.backends.cuda")
        if not hasattr(kitchen, "sol_key_order"):
            raise ImportError("this comfy-kitchen has no Spark")
        q, k, v = (x.transpose(1, 2) for x in qkv)
        order = kitchen.sol_key_order(q, k)
        return measure(lambda: kitchen.sol_attn(q, k, v, scale=scale, topk_ratio=keep, order=order).transpose(1, 2))

    on_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)
    settings = {"dense": None} | {f"tolerance {tolerance}": Sparse(tolerance=tolerance) for tolerance in TOLERANCES}
    for kernel in ("portable", "hopper") if on_hopper else ("portable",):
        for name, sparse in settings.items():
            call: Callable[..., Any] = functools.partial(
                attention, *qkv, scale=scale, backend="int8", kernel=kernel, sparse=sparse
            )
            yield attempt({"backend": f"keel {kernel}", "setting": name}, functools.partial(measure, call))
    if device.type == "cuda" and importlib.util.find_spec("comfy_kitchen") and not safe_mode_reason(device.index or 0):
        for keep in SPARK_KEEPS:
            yield attempt({"backend": SPARK, "setting": f"keep {keep}"}, functools.partial(spark, keep))


def describe(row: Row) -> str:
    start = f"{row['backend']:<26}{row['setting']:<24}"
    if "note" in row:
        return start + row["note"]
    text = f"{start}{row['ms']:9.2f} ms   error {row['error']:6.2%}   worst head {row['worst_head']:6.2%}"
    text += f"   density {row['density']:.3f}   estimate {row['estimate']:6.2%}" if "density" in row else ""
    return text + ("" if row["scratch_bytes"] is None else f"   scratch {row['scratch_bytes'] / 1e6:5.0f} MB")
