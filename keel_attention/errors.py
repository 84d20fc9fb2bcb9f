"""Keel's own errors, and how it tells and treats a lack of memory. Bad arguments raise TypeError or ValueError."""

from collections.abc import Callable
from contextlib import suppress

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_vetoes: list[Callable[[], bool]] = []


class Unsupported(RuntimeError):
    """The call is valid, but the backend that was asked for cannot take it. The message is the reason."""


class NativeUnavailable(Unsupported):
    """The native module is missing, damaged or stale. The message says how to repair it."""


class DeviceFault(RuntimeError):
    """CUDA cannot work again in this process, so neither a retry nor a fallback can help."""


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch raises OutOfMemoryError only from its own allocator. Any other allocation fails as a CUDA error."""
    import torch

    if isinstance(error, getattr(torch, "AcceleratorError", RuntimeError)) and (
        getattr(error, "error_code", None) == _CUDA_ERROR_MEMORY_ALLOCATION or "out of memory" in str(error).lower()
    ):
        return True
    return isinstance(error, torch.OutOfMemoryError)


def forbid_retries_while(condition: Callable[[], bool]) -> None:
    """While `condition()`, the first out-of-memory error goes through, with the call's tensors in its traceback.

    For a host whose allocator must hear of a refusal before anything is freed.
    """
    _vetoes.append(condition)


def may_retry(error: BaseException) -> bool:
    """Whether `error` is a lack of memory, and the host allows it. If so, the device is ready for another try."""
    import torch

    if not is_out_of_memory(error) or any(veto() for veto in _vetoes):
        return False
    if not isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized():
        with suppress(RuntimeError):  # CUDA may report the same error once more, at the next launch.
            torch.ones(1, device="cuda")
    return True
