"""Reads the workflow that the browser sends with a prompt. Only there do bypassed nodes and subgraphs exist."""

from collections import defaultdict
from collections.abc import Container
from typing import Any

from .graphs import ATTENTION_NODE

_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = "-10", "-20"  # The ids that links give to a subgraph's two ends.
_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")


def id_of(extra_data: Any) -> Any:
    """An API client may send anything, or nothing."""
    try:
        return extra_data["extra_pnginfo"]["workflow"]["id"]
    except (KeyError, TypeError):
        return None


class _ModelWires:
    """The links that may carry a model, through every subgraph. Nodes have the ids that a prompt gives them."""

    def __init__(self, workflow: dict[str, Any]) -> None:
        self._subgraphs = {each["id"]: each for each in workflow.get("definitions", {}).get("subgraphs", ())}
        self.attention_nodes: list[str] = []
        self.targets: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)  # Each with its input's name.
        self._add(workflow, "")

    def _add(self, graph: dict[str, Any], prefix: str) -> None:
        nodes = {str(node["id"]): node for node in graph["nodes"]}
        subgraph_nodes = {key for key, node in nodes.items() if node["type"] in self._subgraphs}
        for key, node in nodes.items():
            if key in subgraph_nodes:
                self._add(self._subgraphs[node["type"]], f"{prefix}{key}:")
            elif node["type"] == ATTENTION_NODE:
                self.attention_nodes.append(prefix + key)
            elif node["type"] == "SetNode":  # KJNodes' pair, which the browser joins by name.
                self.targets[prefix + key].append((f"variable {node['widgets_values'][0]}", ""))
            elif node["type"] == "GetNode":
                self.targets[f"variable {node['widgets_values'][0]}"].append((prefix + key, ""))

        names = {slot.get("link"): slot["name"] for node in nodes.values() for slot in node.get("inputs", ())}
        for saved in graph.get("links", ()):
            link = saved if isinstance(saved, dict) else dict(zip(_LINK_FIELDS, saved, strict=False))
            origin, target, name = str(link["origin_id"]), str(link["target_id"]), names.get(link["id"], "")
            if origin == _SUBGRAPH_INPUTS:
                origin = f"input {graph['inputs'][link['origin_slot']]['name']}"
            elif origin in subgraph_nodes:
                origin += f":output {link['origin_slot']}"
            if target == _SUBGRAPH_OUTPUTS:
                target = f"output {link['target_slot']}"
            elif target in subgraph_nodes:
                target += f":input {name}"
            if link["type"] in ("MODEL", "*"):
                self.targets[prefix + origin].append((prefix + target, name))


def inputs_behind_bypassed_nodes(extra_data: Any, prompt: Container[str]) -> list[tuple[str, str]]:
    """Each node of the prompt, with its input, whose model goes round an attention node that the user has bypassed."""
    try:
        wires = _ModelWires(extra_data["extra_pnginfo"]["workflow"])
    except (LookupError, TypeError, AttributeError, RecursionError):
        return []
    waiting = [node_id for node_id in wires.attention_nodes if node_id not in prompt]
    found = []
    while waiting:
        for target, name in wires.targets.pop(waiting.pop(), ()):
            if target in prompt:
                found.append((target, name))
            else:
                waiting.append(target)
    return found
