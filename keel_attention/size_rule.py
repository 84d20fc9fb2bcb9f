"""Whether INT8 is the faster path for a call."""

from .arguments import Call


def preferred_kernel(device: int) -> str:
    return ""


def objection(call: Call) -> str | None:
    return None if min(call.shape[3:5]) >= 1024 else "PyTorch is faster on calls this short"


def table(device: int) -> dict[str, str]:
    return {}
