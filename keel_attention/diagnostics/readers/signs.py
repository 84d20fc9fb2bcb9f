"""What a line of someone else's log says about the GPU."""

import re
from typing import Any

from ..fatal_errors import FATAL_ERRORS, name_error
from .model import Event

# Lines are compared without their spaces, so that a phrase is found however a console wrapped it.
_FATAL_TEXTS = {text.replace(" ", ""): code for code, text in FATAL_ERRORS.items()}
# As PyTorch, Triton, aimdo and Keel's own request for a restart spell an error.
_FATAL = re.compile(
    rf"(?:CUDAerror:|\[CUDA\]:)(?P<text>{'|'.join(map(re.escape, _FATAL_TEXTS))})"
    r"|(?:CUDAAPIFAILED\(|(?P<again>unusableafter)CUDAerror)(?P<code>\d{3})(?!\d)"
)
_PHRASES = {
    "GPUislost": "lost",
    "GPUrequiresreset": "lost",
    "fallenoffthebus": "lost",
    "Nodeviceswerefound": "lost",
    "Unabletodeterminethedevicehandle": "lost",
    "VRAMAllocationfailed": "aimdo",
    "Exceptionduringprocessing": "exception",
    "gotprompt": "prompt",
    "invalidprompt:": "invalid",
    "Promptexecutedin": "end",
    "Requestedtoload": "model",
    "preparedfordynamicVRAMloading": "model",
    "ComfyUIstartuptime": "start",
    "TotalVRAM": "start",
    "Startingserver": "start",
}
_PHRASE = re.compile("|".join(_PHRASES))
# Trouble that Keel cannot name. It rules out an all-clear.
DOUBT = re.compile(
    r"CUDA error: (?!out of memory|no kernel image|invalid (?:arg|conf|device))|cudaError(?:Unknown|Illegal|Launch)"
    r"|CUDA_ERROR_(?:UNKNOWN|ILLEGAL|LAUNCH_[FT])|CU(?:BLAS|DNN)_STATUS_(?:EXECUTION|INTERNAL|MAPPING)"
    r"|CUDA unknown error|No CUDA GPUs are available|Windows fatal exception: (?:access|stack)|Fatal Python error"
    r"|Segmentation fault|DXGI_ERROR_DEVICE_|nvlddmkm|NVRM|Xid\b|ERR!|Unknown Error|Bug[cC]heck|Kernel-Power|WHEA"
)
# tqdm's bar: "name:  25%|##  | 5/20 [00:51<02:33, 10.21s/it]".
_BAR = re.compile(
    r"(?P<name>[A-Za-z][\w .()-]{0,60}: +)?(?:\d+%\|[^|]*\| *)?(?P<done>\d{1,9})/\d+ \[[^\]]*(?:it/s|s/it)"
)
_CARD = re.compile(r"GPU ?(?:(\d\d?): )?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})", re.IGNORECASE)


def read_sign(line: str) -> Event | None:
    """An event without its time. A progress bar's `code` is the number of steps that are done."""
    squeezed = line.replace(" ", "")
    if "CUDA" in squeezed and (found := _FATAL.search(squeezed)):
        code = _FATAL_TEXTS[found["text"]] if found["text"] else int(found["code"])
        if code in FATAL_ERRORS:
            return Event("fatal", name_error(code), code=code, late=bool(found["again"]))
    if found := _PHRASE.search(squeezed):
        return Event(_PHRASES[found[0]], line)
    # Downloads and loaders name their bars. ComfyUI's samplers do not.
    if ("it/s" in line or "s/it" in line) and (bar := _BAR.search(line[:500])):
        sampling = not bar["name"] or "sampl" in bar["name"].lower()
        return Event("sampling", "a progress bar", code=int(bar["done"])) if sampling else None
    return None


def bus_address(text: str) -> str | None:
    """One spelling for "0000:01:00", "0000:01:00.0" and "00000000:01:00.0"."""
    found = re.search(r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}", text.lower())
    return found[0] if found else None


def named_card(line: str) -> dict[str, Any]:
    """What nvidia-smi's complaint says of the card that it cannot reach."""
    found = _CARD.search(line)
    if not found:
        return {}
    return {"bus": bus_address(found[2])} | ({"smi_index": int(found[1])} if found[1] else {})
