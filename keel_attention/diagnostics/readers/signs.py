"""What a line of someone else's log says about the GPU."""

import re
from typing import Any

from ...safety.fatal_errors import FATAL_ERRORS, name_error
from .model import Event

# Lines are compared without their spaces, so that a phrase is found however a console wrapped it.
_FATAL_TEXTS = {text.replace(" ", ""): code for code, text in FATAL_ERRORS.items()}
# As PyTorch, Triton, aimdo and Keel's own request for a restart spell an error.
_FATAL = re.compile(
    rf"(?:CUDAerror:|\[CUDA\]:)(?P<text>{'|'.join(map(re.escape, _FATAL_TEXTS))})"
    r"|(?:CUDAAPIFAILED\(|(?P<again>unusableafter)CUDAerror)(?P<code>\d{3})(?!\d)"
)
_PHRASES = {
    **dict.fromkeys(("GPUislost", "GPU_IS_LOST", "GPUrequiresreset", "fallenoffthebus"), "lost"),
    **dict.fromkeys(("Nodeviceswerefound", "Unabletodeterminethedevicehandle"), "lost"),
    "VRAMAllocationfailed": "aimdo",
    "Exceptionduringprocessing": "exception",
    "gotprompt": "prompt",
    "invalidprompt:": "invalid",
    "Promptexecutedin": "end",
    **dict.fromkeys(("Requestedtoload", "preparedfordynamicVRAMloading"), "model"),
    **dict.fromkeys(("ComfyUIstartuptime", "TotalVRAM", "Startingserver"), "start"),
}
_PHRASE = re.compile("|".join(_PHRASES))
# A complaint is a word of trouble on a line about the card, or one of the terms that are used only in trouble.
_CARD_WORDS = re.compile(r"cuda|cublas|cudnn|nccl|nvml|nvidia|\bgpu|vram|driver|display|dxg|pcie|\baer\b|ven_10de")
_TROUBLE = re.compile(
    r"error|fail|fatal|(?<!de)fault|lost|time[d ]*out|\bh[au]ng|reset|crash|corrupt|invalid|illegal|unknown|removed"
    r"|unable|cannot|can't|could not|respond|inaccessible|insufficient|link down|\bnot?\b.*(found|available|present)"
)
_ALARM = re.compile(
    r"nvlddmkm|nvrm|xid\b|err!|unknown error|bugcheck|kernel-power|whea|livekernelevent|kernel panic|lockup"
    r"|hardware error|fatal exception|fatal python error|segmentation fault|device.(lost|removed|hung)"
)
# A full card, and what a sound Linux says as it boots.
_HARMLESS = re.compile(r"out ?of ?memory|module verification failed|error containment capabilities")
# What ComfyUI and its Manager write between renders.
_ROUTINE = re.compile(r"\[(\d{4}-|INFO|ComfyUI-Manager)|FETCH |To see the GUI|Stopped server|Press any|.*>pause")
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


def complains(line: str) -> bool:
    """Whether the line tells of any trouble with a driver, PCIe or CUDA, known to Keel or not."""
    text = line[:1000].lower()
    troubled = _CARD_WORDS.search(text) and _TROUBLE.search(text) and not _HARMLESS.search(text)
    return bool(troubled or _ALARM.search(text))


def is_routine(line: str) -> bool:
    return bool(_ROUTINE.match(line[:1000])) and line.isascii() and not _TROUBLE.search(line[:1000].lower())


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
