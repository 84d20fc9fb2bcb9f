"""The arguments of an attention call that are not tensors."""

import numbers
from typing import NamedTuple

from .sparsity import BlockMask, Sparse, Sparsity

BACKENDS = ("auto", "int8", "precise", "pytorch")
KERNEL_FAMILIES = ("portable", "hopper")
_FLOAT32_MAX = 3.4e38


class Options(NamedTuple):
    """They are part of the key of a call's route. So a `Sparse`, whose tolerance is not, travels beside them."""

    scale: float | None = None
    causal: bool = False
    return_lse: bool = False
    scratch_limit: int | None = None
    backend: str = "auto"
    kernel: str | None = None
    may_fall_back: bool = False  # To PyTorch, from a backend that cannot take the call.
    part: object = None  # Which half of a call `pack` or `PackedKV.attend` runs: a `Held`.

    def scale_for(self, dim: int) -> float:
        return dim**-0.5 if self.scale is None else self.scale


def checked_options(options: Options, sparse: Sparsity | None, takes_blocks: bool = False) -> Options:
    """With numbers of Python's own types. Raises TypeError or ValueError."""
    scale, causal, return_lse, limit, backend, kernel, may_fall_back, part = options
    for name, flag in (("is_causal", causal), ("return_lse", return_lse)):
        if not isinstance(flag, bool):
            raise TypeError(f"{name} must be a bool, True or False, not {type(flag)}")
    scale = None if scale is None else _checked_scale(scale)
    limit = None if limit is None else checked_bytes("scratch_limit", limit)
    _check_choice(backend, kernel)
    if sparse is not None and not isinstance(sparse, (Sparse, BlockMask) if takes_blocks else Sparse):
        kinds = "Sparse, a BlockMask" if takes_blocks else "Sparse"
        raise TypeError(f"sparse must be a keel_attention.{kinds} or None, not {type(sparse).__name__}")
    return Options(scale, causal, return_lse, limit, backend, kernel, may_fall_back or backend == "auto", part)


def checked_bytes(name: str, count: int) -> int:
    if isinstance(count, bool) or not isinstance(count, (int, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number of bytes, not {type(count).__name__}")
    if count < 0:
        raise ValueError(f"{name} must not be negative, but is {count}")
    return min(int(count), 1 << 62)


def _checked_scale(scale: float) -> float:
    if isinstance(scale, bool) or not isinstance(scale, (float, int, numbers.Real)):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not -_FLOAT32_MAX <= scale <= _FLOAT32_MAX:
        raise ValueError(f"scale must be finite in float32, not {scale}")
    return float(scale)


def _check_choice(backend: str, kernel: str | None) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
    if kernel is None:
        return
    if not isinstance(kernel, str) or kernel.partition("_")[0] not in KERNEL_FAMILIES:
        raise ValueError(f"kernel must be None, one of {KERNEL_FAMILIES} or a kernel's full name, not {kernel!r}")
    if backend == "pytorch":
        raise ValueError("kernel must be None with backend='pytorch', which runs none of Keel's kernels")
