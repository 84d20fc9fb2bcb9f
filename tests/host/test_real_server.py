"""Whole prompts on a real ComfyUI server."""

import json
import re
import shutil

import pytest
import torch
from comfy_server import node, tiny_h3_graph, with_later_node, without_node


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


@pytest.mark.parametrize(("backend", "name"), [("int8", "dense INT8"), ("precise", "keel precise")])
def test_tiny_h3_samples_through_the_node(server, control, backend, name):
    run = server.run(tiny_h3_graph(f"keel {backend}"))
    assert (run.ending, control.ending) == ("success", "success")
    assert f"Attention ran 100% on {name}." in run.status["keel"]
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
    assert f"{exact_calls / 8:.0%} on PyTorch" in status and f"{1 - exact_calls / 8:.0%} on dense INT8" in status


def test_a_mistyped_block_list_is_refused_before_anything_runs(server):
    ending = server.run(tiny_h3_graph("keel int8", exact_blocks="last")).ending
    assert ending.startswith("refused") and "block numbers and ranges" in ending


def test_a_second_queue_is_recorded_from_its_start_while_the_node_is_cached(server):
    server.run(tiny_h3_graph("keel int8", seed=1))
    graph = tiny_h3_graph("keel int8", seed=1, text="src/model-vbar.c:1:ERROR:VRAM Allocation failed (non OOM)")
    run = server.run(graph | {"flight": node("FlightEvents", after=["sampler", 0])})
    assert "keel" in run.cached and "100% on dense INT8" in run.status["keel"]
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
    assert server.run(tiny_h3_graph("keel int8", seed=2)).status["keel"].startswith("Attention ran 100% on dense INT8.")


def test_the_status_is_in_the_console_and_each_prompts_history(server):
    runs = [server.run(tiny_h3_graph("keel int8", seed=3, steps=steps, exact_first_steps=0.01)) for steps in (3, 4)]
    for run, share in zip(runs, (67, 75), strict=True):
        status = server.get(f"/history/{run.prompt_id}")[run.prompt_id]["prompt"][3]["keel_status"]["keel"]
        assert status.startswith(f"Attention ran {share}% on dense INT8") and "Estimates" in status
        assert all(line in server.console() for line in status.splitlines())


def test_cores_attention_node_later_in_the_chain_is_reported(server):
    graph = with_later_node(tiny_h3_graph("keel int8"), "ModelAttentionBackend", attention="pytorch attention")
    status = server.run(graph).status["keel"]
    assert status.startswith("Keel was bypassed") and "later in the chain" in status


def test_a_sampler_whose_model_misses_the_node_is_reported(server):
    graph = tiny_h3_graph("keel int8", seed=4)
    graph["sampler"]["inputs"]["model"] = ["model", 0]
    assert "KSampler #sampler does not pass through Keel's node" in server.run(graph).status["keel"]


def test_the_switch(server):
    switch, before = "keel-switch-model-0", server.run(without_node(tiny_h3_graph("", seed=5)))
    server.post("/settings", {"Keel.EveryModel": True})
    try:
        run = server.run(without_node(tiny_h3_graph("", seed=5)))
        overridden = server.run(tiny_h3_graph("keel precise", seed=5))
    finally:
        server.post("/settings", {"Keel.EveryModel": False})
    assert switch not in before.status and "sampler" not in run.cached
    assert "100% on PyTorch" in run.status[switch]  # What `keel auto` takes on a CPU.
    assert "100% on keel precise" in overridden.status["keel"] and overridden.status[switch] == ""
    assert switch not in server.run(without_node(tiny_h3_graph("", seed=5))).status


def test_the_long_workflows_way_to_save_and_reload_a_joint_latent(server, control):
    graph = tiny_h3_graph("pytorch attention") | {"parts": node("LTXVSeparateAVLatent", av_latent=["sampler", 0])}
    for slot, part in enumerate(("picture", "sound")):
        graph[part] = node("SaveLatent", samples=["parts", slot], filename_prefix=part)
    outputs = server.run(graph).outputs
    reload = {
        "joint": node("LTXVConcatAVLatent", video_latent=["picture", 0], audio_latent=["sound", 0]),
        "video": node("VideoLatentValues", latent=["joint", 0]),
    }
    for part in ("picture", "sound"):
        name = outputs[part]["latents"][0]["filename"]
        shutil.copy(server.folder / "output" / name, server.folder / "input")
        reload[part] = node("LoadLatent", latent=name)
    assert difference(server.run(reload), control) == 0


@pytest.mark.parametrize("low_memory", ["off", "on"])
def test_tiny_h3_samples_with_sparse_attention(server, low_memory):
    def run(**inputs):
        graph = tiny_h3_graph("keel int8", steps=2, **inputs)
        graph["empty"]["inputs"].update(width=800, height=768)  # 4,290 rows.
        return server.run(graph)

    sparse, dense = run(sparse_tolerance=0.5, low_memory=low_memory), run()
    assert (sparse.ending, dense.ending) == ("success", "success")
    status = sparse.status["keel"]
    density, error = map(float, re.search(r"mean density of (\d+)% and error of ([\d.]+)%", status).groups())
    assert "50% on sparse INT8" in status and "stayed on dense INT8: dense_first_steps" in status
    assert density < 90 and 0 < error < 50 * 1.15
    assert 0 < difference(sparse, dense) < 0.1
