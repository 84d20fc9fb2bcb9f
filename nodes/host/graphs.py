"""Reads a prompt's graph."""

import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

ATTENTION_NODE = "KeelModelAttentionBackend"
_RESULTS = ("LATENT", "IMAGE")
_NO_MODEL_INSIDE = (*_RESULTS, "CONDITIONING", "SIGMAS")

Node = dict[str, Any]
GetNode = Callable[[str], Node | None]


def is_well_formed(prompt: Any) -> bool:
    return isinstance(prompt, dict) and all(
        isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
        for node in prompt.values()
    )


def _output_types(node: Node | None) -> list[str]:
    node_class = importlib.import_module("nodes").NODE_CLASS_MAPPINGS.get(node["class_type"]) if node else None
    return [str(kind) for kind in getattr(node_class, "RETURN_TYPES", ())]  # A wildcard type may equal any other.


def links(node: Node, get_node: GetNode) -> Iterator[tuple[str, tuple[str, int], str]]:
    """Each connected input's name, its source's id and slot, and the type that it carries."""
    for name, value in node.get("inputs", {}).items():
        if isinstance(value, list) and [type(part) for part in value] == [str, int]:
            source, slot = value
            if 0 <= slot < len(kinds := _output_types(get_node(source))):
                yield name, (source, slot), kinds[slot]


def may_sample(node: Node, get_node: GetNode) -> bool:
    """Whether a node makes latents or images, and takes a model or calls itself a sampler."""
    return any(kind in _RESULTS for kind in _output_types(node)) and (
        any(kind in ("MODEL", "GUIDER") for *_, kind in links(node, get_node))
        or re.search("(?<!up)sampler", node["class_type"], re.IGNORECASE) is not None
    )


def gets_model_from_keel(node: Node, get_node: GetNode) -> bool:
    waiting, visited = [node], set()
    while waiting:
        for _, (source, _), kind in links(waiting.pop(), get_node):
            if kind not in _NO_MODEL_INSIDE and source not in visited and (earlier := get_node(source)):
                if earlier["class_type"] == ATTENTION_NODE:
                    return True
                visited.add(source)
                waiting.append(earlier)
    return False
