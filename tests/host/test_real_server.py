"""Whole prompts on a real ComfyUI server."""

import json

import pytest
import torch
from comfy_server import node, tiny_h3_graph


def difference(run, control):
    video, expected = (torch.tensor(each.outputs["video"]["values"]) for each in (run, control))
    return float((video - expected).norm() / expected.norm())


@pytest.fixture(scope="module")
def control(server):
    return server.run(tiny_h3_graph("pytorch attention"))


def test_the_nodes_load_beside_cores(server):
    assert {
        "KeelModelAttentionBackend",
        "KeelAttentionDiagnostics",
        "KeelAttentionStress",
        "ModelAttentionBackend",
    } <= set(server.get("/object_info"))
    assert "Keel could not start" not in server.console()


@pytest.mark.parametrize("backend", ["int8", "precise"])
def test_tiny_h3_samples_through_the_node(server, control, backend):
    run = server.run(tiny_h3_graph(f"keel {backend}"))
    assert (run.ending, control.ending) == ("success", "success")
    assert f"Attention calls: 6 on {backend}." in run.status["keel"]
    assert 0 < difference(run, control) < 0.02


@pytest.mark.parametrize(
    ("inputs", "exact_calls"),
    [
        ({"exact_first_steps": 0.5}, 4),
        ({"exact_blocks": "1"}, 4),
        ({"exact_first_steps": 0.25, "exact_blocks": "0"}, 5),
    ],
)
def test_exact_steps_and_blocks_on_h3(server, inputs, exact_calls):
    status = server.run(tiny_h3_graph("keel int8", steps=4, **inputs)).status["keel"]
    assert f"{exact_calls} on pytorch" in status and f"{8 - exact_calls} on int8" in status


def test_a_mistyped_block_list_is_refused_before_anything_runs(server):
    ending = server.run(tiny_h3_graph("keel int8", exact_blocks="last")).ending
    assert ending.startswith("refused") and "block numbers and ranges" in ending


def test_a_second_queue_is_recorded_from_its_start_while_the_node_is_cached(server):
    server.run(tiny_h3_graph("keel int8", seed=1))
    graph = tiny_h3_graph("keel int8", seed=1, text="src/model-vbar.c:1:ERROR:VRAM Allocation failed (non OOM)")
    run = server.run(graph | {"flight": node("FlightEvents", after=["sampler", 0])})
    assert "keel" in run.cached and "6 on int8" in run.status["keel"]
    events = [(event["type"], event["text"]) for event in run.outputs["flight"]["events"]]
    order = [events.index(("node", "TinyTextEncoder #text"))]
    order += [[kind for kind, _ in events].index("aimdo"), events.index(("node", "KSampler #sampler"))]
    assert order == sorted(order)
    assert run.outputs["flight"]["cache_providers"] == [0]


def test_diagnostics_run_afresh_and_give_three_outputs(server):
    graph = tiny_h3_graph("keel int8") | {
        "json": node("PreviewAny", source=["report", 1]),
        "plot": node("PreviewImage", images=["report", 2]),
    }
    server.run(graph)
    run = server.run(graph)
    assert "sampler" in run.cached and "report" not in run.cached
    assert "ComfyUI" in run.text("report") and str(server.folder) not in run.text("report")
    assert json.loads(run.text("json"))["version"] == 1
    assert len(run.outputs["plot"]["images"]) == 1


def test_cancel_ends_a_long_run_and_costs_nothing(server):
    size = {"heads": 1, "queries": 64, "keys": 300, "seconds": 3600}
    stress = {"stress": node("KeelAttentionStress", attention="keel int8", safe_mode=True, **size)}
    assert server.run(stress, cancel_on="progress").ending == "interrupted"
    assert list(server.folder.glob("keel/markers/*")) == []
    assert server.run(tiny_h3_graph("keel int8", seed=2)).status["keel"].startswith("Attention calls: 6 on int8.")
