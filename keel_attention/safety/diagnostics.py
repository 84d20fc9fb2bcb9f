"""The report, with nothing private in it, and the rest of what the diagnostics node offers."""

import json
import math
import platform
import re
import runpy
import sys
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import __version__, native, size_rule
from ..errors import NativeUnavailable
from .state import monitor, utf8


@dataclass(frozen=True)
class Report:
    text: str
    data: dict[str, Any]


def _redact(value: Any) -> Any:
    """Takes the home folder, and any folder that is named after a user, out of every string."""
    if isinstance(value, dict):
        return {_redact(key): _redact(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_redact(item) for item in value]
    if not isinstance(value, str):
        return None if isinstance(value, float) and not math.isfinite(value) else value
    if name := Path.home().name:
        folder = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(Path.home()))))
        symbol = "%USERPROFILE%" if sys.platform == "win32" else "$HOME"
        value = re.sub(rf"(?<![\w.-]){folder}(?![\w.-])", symbol, value, flags=re.IGNORECASE)
        value = re.sub(rf"(?<=[\\/]){re.escape(name)}(?=[\\/'\"]|$)", "USER", value, flags=re.IGNORECASE)
    return utf8(re.sub(r"([\\/](?:Users|home)[\\/]+)[^\\/'\"\n]+", r"\1USER", value)).decode()


def _versions() -> dict[str, str]:
    found = {"Keel": __version__, "Python": platform.python_version(), "system": platform.platform()}
    if not (torch := find_spec("torch")) or not torch.origin:
        return found | {"torch": "not installed"}
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))  # Importing torch would take seconds.
    return found | {"torch": build["__version__"], "CUDA runtime": build["cuda"] or "none"}


def report(versions: dict[str, str] | None = None, comparison: list[dict[str, Any]] | None = None) -> Report:
    """`versions` adds the host's; `comparison` is the result of `bench.quick_comparison`."""
    extras = {"versions": _versions() | (versions or {}), "comparison": comparison or []}
    try:
        core = native.load().safety
    except NativeUnavailable as error:
        data = _redact({"version": 1, "devices": [], "problems": [str(error)]} | extras)
        lines = [f"  {name} {version}" for name, version in data["versions"].items()]
        return Report("\n".join([f"PyTorch attention only. {data['problems'][0]}", "", "Versions", *lines]), data)
    facts = json.loads(monitor().report())
    for device in facts["devices"]:
        device["size_rule"] = size_rule.table(device["index"]) if device["kernels"] else None
    data = _redact(facts | extras)
    return Report(core.report_text(json.dumps(data)), data)


def flight() -> dict[str, list[dict[str, Any]]]:
    """The last render's samples and events, for a plot."""
    watch = monitor()
    return _redact(json.loads(watch.flight())) if watch else {"samples": [], "events": []}


def reset() -> str:
    """Lifts safe mode and forgets the self-test verdicts. Returns what to tell the user."""
    watch = monitor()
    return watch.reset()[1] if watch else "Without Keel's native module there is nothing to reset."
