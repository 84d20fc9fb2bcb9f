"""ComfyUI's entry to Keel: registers the nodes, and never fails the host's start."""

import importlib.util
import logging
import sys
from pathlib import Path

WEB_DIRECTORY = "web"
NODE_CLASS_MAPPINGS: dict[str, type] = {}
NODE_DISPLAY_NAME_MAPPINGS: dict[str, str] = {}


def _import_top_level(name: str) -> None:
    """Import one of the plugin's packages under its own name, which is how other plugins reach it too.

    The plugin's folder stays off sys.path: there, its `nodes` package would hide ComfyUI's `nodes` module.
    """
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, Path(__file__).resolve().parent / name / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(sys.modules[name])
    except Exception:
        del sys.modules[name]
        raise


try:
    _import_top_level("keel_attention")
    from . import nodes

    NODE_CLASS_MAPPINGS.update(nodes.CLASSES)
    NODE_DISPLAY_NAME_MAPPINGS.update(nodes.DISPLAY_NAMES)
    nodes.start()
except Exception:
    logging.getLogger("keel").exception("Keel could not start. It needs ComfyUI 0.33 or later, and all its own files.")
