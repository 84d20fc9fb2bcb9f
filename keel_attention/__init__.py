"""INT8 attention for PyTorch. Importing the package loads neither torch nor the native module."""

import importlib.util
import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import diffusers as diffusers
    from . import parallel as parallel
    from .exports import *  # noqa: F403

__version__ = "0.2.0"
_SCRIPT = Path(__file__).resolve().parent.parent / "keel.py"
# Settled on import, so that a refusal in the middle of a render does not depend on the disk.
ENTRY_POINT = (str(_SCRIPT),) if _SCRIPT.is_file() else ("-m", "keel_attention")


def __getattr__(name: str) -> Any:
    if name.isidentifier() and importlib.util.find_spec(f".{name}", __name__):
        return importlib.import_module(f".{name}", __name__)
    if name == "__all__" or not name.startswith("_"):
        exports = vars(importlib.import_module(".exports", __name__))
        public = {key: value for key, value in exports.items() if not key.startswith("_")}
        globals().update(public, __all__=list(public))
    if name not in globals():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals()[name]


def python_command(*arguments: str) -> str:
    """A command for this Python, ready to paste into a shell."""
    return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([sys.executable, *arguments])


def command_line(*arguments: str) -> str:
    """A command of Keel's command line, ready to paste into a shell."""
    return python_command(*ENTRY_POINT, *arguments)
