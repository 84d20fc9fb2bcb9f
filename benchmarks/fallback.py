"""Keel's PyTorch path against ComfyUI's order of kernels, as ratios in this one run: `python benchmarks/fallback.py`.

Flash attention is turned off and cuDNN put last, which is how a Windows build of PyTorch starts on an RTX card.
Exits with 1 if a target is missed.
"""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from benchmarks.racing import race
from keel_attention import attend
from keel_attention.bench import timing
from keel_attention.bench.inputs import relative_error

ON_WINDOWS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]
IN_COMFYUI = [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
WITHOUT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SPARE_MS = 0.01  # For the host time of a call.
MOST_DISTANCE = 0.01


class Case(NamedTuple):
    name: str
    heads: int
    key_heads: int
    queries: int
    keys: int
    most: float = 1.05  # Keel's time over the host's. Masks and pieces get more, for the passes that guard them.
    mask: str | None = None
    cudnn: bool = True


CASES = [
    Case("h3", 56, 56, 30_000, 30_000),
    Case("flux", 24, 24, 4608, 4608),
    Case("short", 24, 24, 256, 256),
    Case("cross-attention", 40, 40, 32_760, 512),
    Case("cross-attention, key mask", 40, 40, 32_760, 512, 1.1, mask="keys"),
    Case("full mask", 24, 24, 8192, 8192, 1.1, mask="pairs"),
    Case("grouped heads", 32, 8, 8192, 8192),
    Case("grouped heads, cuDNN off", 32, 8, 8192, 8192, cudnn=False),
    Case("in pieces", 32, 32, 100_000, 100_000, 1.1),
]


def tensors(case: Case, device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    def noise(heads: int, rows: int) -> Tensor:
        return torch.randn(1, rows, heads, 128, dtype=torch.bfloat16, device=device).transpose(1, 2)

    rows = {None: 0, "keys": 1, "pairs": case.queries}[case.mask]
    mask = torch.rand(1, 1, rows, case.keys, device=device) < 0.9 if rows else None
    return noise(case.heads, case.queries), noise(case.key_heads, case.keys), noise(case.key_heads, case.keys), mask


def host(case: Case, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Without cuDNN it repeats grouped heads, which is the best that a caller can do."""
    if not case.cudnn:
        k, v = (tensor.repeat_interleave(case.heads // case.key_heads, 1) for tensor in (k, v))
    with sdpa_kernel(IN_COMFYUI if case.cudnn else WITHOUT_CUDNN, set_priority=True):
        return scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1])


def meets_target(case: Case, device: torch.device) -> bool:
    q, k, v, mask = tensors(case, device)
    ours = functools.partial(attend, q, k, v, attn_mask=mask, backend="pytorch")
    theirs = functools.partial(host, case, q, k, v, mask)
    with sdpa_kernel(ON_WINDOWS if case.cudnn else WITHOUT_CUDNN, set_priority=True):
        distance = relative_error(ours()[:, :, ::97], theirs()[:, :, ::97])
        keel_ms, host_ms = race([ours, theirs], device, rounds=3 if case.keys > 10_000 else 15)
    met = keel_ms <= max(case.most * host_ms, host_ms + SPARE_MS) and distance <= MOST_DISTANCE
    print(
        f"{'met   ' if met else 'MISSED'} {case.name}: Keel {keel_ms:.3f} ms over the host's {host_ms:.3f} ms is "
        f"{keel_ms / host_ms:.3f} (at most {case.most:g}), {distance:.2%} apart",
        flush=True,
    )
    return met


def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU")
    gpu = torch.device("cuda", 0)
    print(torch.cuda.get_device_name(gpu), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    q, k, v, _ = tensors(CASES[0], gpu)
    scaled_dot_product_attention(q[:, :, :64], k, v)  # PyTorch's first call may set an order of its own.
    with sdpa_kernel(ON_WINDOWS, set_priority=True):
        bare_ms = timing.milliseconds(functools.partial(scaled_dot_product_attention, q, k, v), gpu, 0.1)
    print(f"       {CASES[0].name}, PyTorch's own choice: {bare_ms:.3f} ms")
    del q, k, v
    missed = sum(not meets_target(case, gpu) for case in CASES)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
