"""Makes text fit to post: no user's name, home folder or card's UUID, and nothing that a terminal obeys."""

import functools
import math
import os
import re
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .. import ENTRY_POINT, python_command
from ..freshness import ROOT

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_UUID = re.compile(r"(?<=GPU-|MIG-)[0-9a-f]{8}-[0-9a-f-]{4,27}", re.IGNORECASE)  # A quoted line may be cut inside it.
_SYSLOG_HOST = re.compile(r"(?<=:\d\d )\S+(?= [\w.-]+\[\d+\]: )")


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_text(key, change): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_each_text(item, change) for item in value]
    if isinstance(value, str):
        return change(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def printable(value: Any) -> Any:
    """With every string in it made one plain line."""
    return _each_text(value, lambda text: _CONTROL.sub(" ", text).encode(errors="replace").decode())


@functools.cache
def anonymous_argument(argument: str, windows: bool = sys.platform == "win32") -> str:
    """Quoted for the shell, with its variables for the home folder and the user's name where they hold just that."""
    variables = ("USERPROFILE", "USERNAME") if windows else ("HOME", "USER")
    folder, user = (re.escape(os.environ.get(name, "").rstrip("/\\")) or "(?!)" for name in variables)
    private = re.compile(rf"(^{folder}|(?<=[\\/]){user})(?=[\\/])", re.IGNORECASE if windows else 0)
    pieces = private.split(argument)  # Every second one is private.
    words = []
    for place, piece in enumerate(pieces):
        variable = variables[place > 1 or bool(pieces[0])]
        if windows:
            words.append(f"%{variable}%" if place % 2 else piece)
        elif piece:
            words.append(f'"${variable}"' if place % 2 else shlex.quote(piece))
    text = "".join(words)
    return f'"{text}"' if windows and re.search(r"[ %&()^,;=]", text) else text


def anonymous_text(text: str) -> str:
    """Without what names a user or a machine. Keel's commands in it still run."""
    for arguments in (ENTRY_POINT, (str(ROOT / "install.py"),)):
        if (plain := python_command(*arguments)) in text:
            command = " ".join(map(anonymous_argument, (sys.executable, *arguments)))
            return command.join(map(anonymous_text, text.split(plain)))
    text = _SYSLOG_HOST.sub("HOST", _UUID.sub("UUID", text))
    if name := Path.home().name:
        folder = r"[\\/]+".join(map(re.escape, re.split(r"[\\/]", str(Path.home()))))
        symbol = "%USERPROFILE%" if sys.platform == "win32" else "$HOME"
        text = re.sub(rf"(?<![\w.-]){folder}(?![\w.-])", symbol, text, flags=re.IGNORECASE)
        text = re.sub(rf"(?<=[\\/]){re.escape(name)}(?=[\\/'\"]|$)", "USER", text, flags=re.IGNORECASE)
    return re.sub(r"([\\/](?:Users|home)[\\/]+)[^\\/'\"\n]+", r"\1USER", text, flags=re.IGNORECASE)


def redact(value: Any) -> Any:
    """Printable and anonymous."""
    return printable(_each_text(value, anonymous_text))
