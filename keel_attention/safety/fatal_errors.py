"""The CUDA errors after which a process must restart. The native module is built from the same table.

They are those that CUDA documents as sticky, and two more: 214 (ECC), and 999, which is what a lost card gives.
"""

import csv
from pathlib import Path
from typing import Any

UNKNOWN_ERROR = 999
_ROWS = csv.reader(Path(__file__).with_suffix(".csv").read_text(encoding="ascii").splitlines()[1:])
FATAL_ERRORS = {int(code): text for code, text in _ROWS}


def name_error(code: int) -> str:
    """As in "CUDA error 700 (an illegal memory access)"."""
    return f"CUDA error {code} ({FATAL_ERRORS[code]})" if code in FATAL_ERRORS else f"CUDA error {code}"


def describe_fault(fault: dict[str, Any]) -> str:
    """For a card that cannot work again in this process."""
    card = f"GPU {fault['index']}" + (f" ({fault['name']})" if fault["name"] else "")
    if not fault["code"]:
        return f"{card}: the GPU is lost. Reboot the machine to get it back."
    return f"{card} is unusable after {name_error(fault['code'])}. Restart ComfyUI, or whichever program this is."
