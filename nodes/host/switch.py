"""The switch that turns Keel on for every model: it puts an attention node behind each loader of a queued prompt.

So ComfyUI's cache knows the difference, and any attention node of the user's comes later in the chain and wins.
"""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ..attention import choices
from . import graphs, workflow

ID_PREFIX = "keel-switch"
TURNED_OFF = "Keel was off for a model of this prompt, because its attention node is bypassed."
_BYPASSED = "keel_bypassed"  # Marks a loader, in the part of a node that ComfyUI ignores.
_ON_OFF = dict.fromkeys(("1", "on", "true", "yes"), "on") | dict.fromkeys(("0", "off", "false", "no"), "off")


def _share(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise ValueError(text)
    return float(text)


class _Setting(NamedTuple):
    """One of those that web/keel.js adds to ComfyUI's settings, and the environment variable that outranks it."""

    id: str
    variable: str
    parse: Callable[[str], Any]
    default: str
    expected: str

    def read(self) -> Any:
        name, text = self.variable, os.environ.get(self.variable, "").strip(" \"'\r\n")
        if not text:
            name, text = self.id, str(_saved_settings().get(self.id, self.default))
        try:
            return self.parse(text.lower())
        except (KeyError, ValueError):
            message = "Keel: %s must be %s, not %r, so it counts as %s."
            logging.getLogger("keel").warning(message, name, self.expected, text, self.default)
            return self.parse(self.default)


_EVERY_MODEL = _Setting("Keel.EveryModel", "KEEL_EVERY_MODEL", lambda text: _ON_OFF[text] == "on", "0", "1 or 0")
_TOLERANCE = _Setting("Keel.SparseTolerance", "KEEL_SPARSE_TOLERANCE", _share, "0", "from 0 to 1, such as 0.05 for 5%")
_LOW_MEMORY = _Setting(
    "Keel.LowMemory", "KEEL_LOW_MEMORY", (_ON_OFF | {"auto": "auto"}).__getitem__, "auto", "auto, on or off"
)


def _saved_settings() -> dict[str, Any]:
    import folder_paths

    try:
        settings = json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except (OSError, ValueError):  # ComfyUI falls back on the defaults too, and reports a damaged file itself.
        return {}
    return settings if isinstance(settings, dict) else {}


def is_on() -> bool:
    return bool(_EVERY_MODEL.read())


def added(node_id: str | None) -> bool:
    return str(node_id).startswith(ID_PREFIX)


def spared(sampler: graphs.Node, get_node: graphs.GetNode) -> bool:
    """Whether the switch left this sampler's model alone, because the user has bypassed its attention node."""
    sources = graphs.model_sources(sampler, get_node).values()
    return not graphs.gets_model_from_keel(sampler, get_node) and any(_BYPASSED in graphs.meta(its) for its in sources)


def on_prompt(request: dict[str, Any]) -> dict[str, Any]:
    """ComfyUI calls this before it validates a prompt. A malformed one is left for that."""
    prompt: Any = request.get("prompt")
    if not is_on() or not graphs.is_well_formed(prompt):
        return request
    bypassed = {
        loader
        for node_id, wanted in workflow.inputs_behind_bypassed_nodes(request.get("extra_data"), prompt)
        for name, output, _ in graphs.links(prompt[node_id], prompt.get)
        if name == wanted
        for loader in graphs.loaders(output, prompt.get)
    }
    settings = {"attention": choices.DEFAULT, "safe_mode": True}
    settings |= {"sparse_tolerance": _TOLERANCE.read(), "low_memory": _LOW_MEMORY.read()}
    rewired = {}
    for node_id, node in prompt.items():
        inputs = dict(node["inputs"])
        for name, output, _ in graphs.links(node, prompt.get):
            may_add = output not in bypassed and node["class_type"] != graphs.ATTENTION_NODE
            if may_add and graphs.is_loader(output, prompt.get):
                new_id = f"{ID_PREFIX}-{output[0].replace(':', '.')}-{output[1]}"  # A colon would name a subgraph.
                rewired[new_id] = {"class_type": graphs.ATTENTION_NODE, "inputs": {"model": list(output), **settings}}
                inputs[name] = [new_id, 0]
        rewired[node_id] = node | {"inputs": inputs}
    for node_id, _ in bypassed:
        rewired[node_id]["_meta"] = graphs.meta(prompt[node_id]) | {_BYPASSED: True}
    return request | {"prompt": rewired}
