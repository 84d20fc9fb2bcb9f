"""All that Keel knows of each model, one folder a model."""

from typing import Any

from .h3.layout import H3Layout
from .joint import JointLayout
from .layout import Layout
from .ltx.layout import LtxLayout

_LAYOUTS = {  # By the module of the host's class.
    "comfy.ldm.minimax.model": H3Layout,
    "comfy.ldm.lightricks.model": LtxLayout,
    "comfy.ldm.wan.model": Layout,
}


def layout_of(patcher: Any) -> Layout:
    classes = type(getattr(patcher.model, "diffusion_model", None)).__mro__
    return next((_LAYOUTS[each.__module__] for each in classes if each.__module__ in _LAYOUTS), JointLayout)()
