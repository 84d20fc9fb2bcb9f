"""Reads a prompt's graph."""

import importlib
import re
from collections.abc import Callable, Iterator
from typing import Any

ATTENTION_NODE = "KeelModelAttentionBackend"
_RESULTS = ("LATENT", "IMAGE")
_NO_MODEL_INSIDE = (*_RESULTS, "CONDITIONING", "SIGMAS")
_MAY_BE_MODEL = ("MODEL", "*", "COMFY_MATCHTYPE_V3")  # The last two come out of switches and other pass-throughs.

Node = dict[str, Any]
Output = tuple[str, int]  # A node's id and slot.
GetNode = Callable[[str], Node | None]


def is_well_formed(prompt: Any) -> bool:
    return isinstance(prompt, dict) and all(
        isinstance(node, dict) and isinstance(node.get("class_type"), str) and isinstance(node.get("inputs"), dict)
        for node in prompt.values()
    )


def meta(node: Node) -> dict[str, Any]:
    given = node.get("_meta")
    return given if isinstance(given, dict) else {}


def _output_types(node: Node | None) -> list[str]:
    node_class = importlib.import_module("nodes").NODE_CLASS_MAPPINGS.get(node["class_type"]) if node else None
    return [str(kind) for kind in getattr(node_class, "RETURN_TYPES", ())]  # A wildcard type may equal any other.


def links(node: Node, get_node: GetNode) -> Iterator[tuple[str, Output, str]]:
    """Each connected input's name, its source, and the type that it carries."""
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


def _upstream(node: Node, get_node: GetNode, follows: Callable[[Node, str], bool]) -> dict[Output, str]:
    """The outputs, with their types, that reach a node by links whose target and type `follows` accepts."""
    waiting, found = [node], {}
    while waiting:
        for _, output, kind in links(target := waiting.pop(), get_node):
            if output not in found and follows(target, kind) and (earlier := get_node(output[0])):
                found[output] = kind
                waiting.append(earlier)
    return found


def _models_into(node: Node, get_node: GetNode) -> list[Output]:
    outputs = _upstream(node, get_node, lambda _, kind: kind in _MAY_BE_MODEL)
    return [output for output, kind in outputs.items() if kind == "MODEL"]


def is_loader(output: Output, get_node: GetNode) -> bool:
    """Whether an output is a model that is made from no other."""
    node = get_node(output[0])
    return node is not None and _output_types(node)[output[1]] == "MODEL" and not _models_into(node, get_node)


def loaders(output: Output, get_node: GetNode) -> list[Output]:
    """Where the model at an output comes from. After a merge or a switch, that is several places."""
    return [each for each in (output, *_models_into(get_node(output[0]) or {}, get_node)) if is_loader(each, get_node)]


def model_sources(sampler: Node, get_node: GetNode) -> dict[str, Node]:
    """By id, the nodes that a sampler's model may come through, back to the nearest attention node of Keel's."""

    def follows(target: Node, kind: str) -> bool:
        return kind not in _NO_MODEL_INSIDE and target["class_type"] != ATTENTION_NODE

    return {node_id: node for node_id, _ in _upstream(sampler, get_node, follows) if (node := get_node(node_id))}


def gets_model_from_keel(sampler: Node, get_node: GetNode) -> bool:
    return any(node["class_type"] == ATTENTION_NODE for node in model_sources(sampler, get_node).values())
