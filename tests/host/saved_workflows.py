"""Workflows as files: today's templates, and those of each release, which are archives of its `workflows` folder."""

import json
import zipfile
from pathlib import Path

from comfy_server import ROOT

KEEL = "KeelModelAttentionBackend"
# What each saved value meant when it was released. A workflow stores only their order.
RELEASED_WIDGETS = {
    KEEL: "attention safe_mode exact_first_steps exact_blocks sparse_tolerance dense_first_steps low_memory",
    "KeelAttentionDiagnostics": "compare_backends tune lift_incident",
    "KeelAttentionStress": "attention safe_mode heads queries keys seconds",
}
RELEASED = {
    f"{archive.stem}/{file.stem}": json.loads(file.read_bytes())
    for archive in sorted(Path(__file__).with_name("released_workflows").glob("*.zip"))
    for file in zipfile.Path(archive, "workflows/").iterdir()
}


def read(name):
    return json.loads((ROOT / "workflows" / f"{name}.json").read_bytes())


def keel_settings(node):
    return dict(zip(RELEASED_WIDGETS[node["type"]].split(), node["widgets_values"], strict=False))


def all_nodes(workflow):
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", ())]
    return [node for graph in graphs for node in graph["nodes"]]


def downloads(workflow):
    models = (model for node in all_nodes(workflow) for model in node["properties"].get("models", ()))
    return {(model["directory"], model["name"], model["url"]) for model in models}
