"""Keel's templates and ComfyUI's own, run whole in the real frontend on tiny random models.

Screenshots are left in pytest's temporary folder.
"""

import json
import re
import shutil

import pytest
import torch
from comfy_browser import open_page, toggle_panel
from comfy_server import ROOT
from saved_workflows import KEEL, RELEASED, all_nodes, downloads, keel_settings, read

OWN = sorted(path.stem for path in ROOT.glob("workflows/*.json"))
# Each with the number of its models.
OFFICIAL = {"video_minimax_h3_i2v": 1, "video_minimax_h3_r2v": 1, "video_ltx2_3_flf2v": 1, "video_wan2_2_14B_t2v": 2}
EVERYDAY = ["h3_everyday", "h3_fast", "h3_50_seconds_720p", "ltx2_image_to_video", "wan_text_to_video"]
SMALL = {"width": 192, "height": 128, "length": 9, "frames_number": 9}
ALL_NODES = "[app.rootGraph, ...app.rootGraph.subgraphs.values()].flatMap(graph => graph.nodes)"
ADD_KEEL_NODES = f"""{ALL_NODES}.filter(node => /Guider|KSamplerAdvanced/.test(node.type)).forEach(user => {{
    const slot = user.findInputSlot('model'), link = user.getInputLink(slot), keel = LiteGraph.createNode('{KEEL}');
    user.graph.add(keel);
    user.graph.getNodeById(link.origin_id).connect(link.origin_slot, keel, 0);
    keel.connect(0, user, slot);
}})"""


def official(server, name):
    return json.loads(json.dumps(server.get(f"/templates/{name}.json")).replace('"randomize"', '"fixed"'))


def shrink(route):
    """Queue the browser's prompt at a small size."""
    request = route.request.post_data_json
    for inputs in (node["inputs"] for node in request["prompt"].values()):
        inputs |= {name: size for name in inputs if (size := SMALL.get(name.split(".")[-1]))}
    route.continue_(post_data=json.dumps(request))


@pytest.fixture(scope="module")
def page(server, comfyui_path):
    workflows = [*map(read, OWN), *(official(server, name) for name in OFFICIAL)]
    server.post("/test/weights", [model[:2] for workflow in workflows for model in downloads(workflow)])
    for directory, name, _ in (model for workflow in RELEASED.values() for model in downloads(workflow)):
        (server.folder / "models" / directory / name).touch()
    for node in (node for workflow in workflows for node in all_nodes(workflow) if node["type"] == "LoadImage"):
        shutil.copy(comfyui_path / "input" / "example.png", server.folder / "input" / node["widgets_values"][0])
    with open_page(server) as page:
        page.route("**/api/prompt", lambda route: shrink(route) if route.request.post_data else route.continue_())
        yield page


def open_template(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow, true, true, null, {openSource: 'template'})", workflow)


def validated_prompt(server, page):
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    assert page.evaluate("app.rootGraph.nodes.filter(node => node.has_errors).map(node => node.type)") == []
    assert page.request.post(f"{server.url}/test/validate", data=prompt).json() == {"valid": True, "node_errors": {}}
    return prompt


def render(server, page):
    """Press Run. Gives the nodes' texts, and the latent of the video that was saved."""
    (server.folder / "decoded.pt").unlink(missing_ok=True)
    with page.expect_response(lambda reply: reply.url.endswith("/prompt") and reply.request.post_data) as queued:
        page.evaluate("app.queuePrompt(0)")
    prompt_id = queued.value.json()["prompt_id"]
    while not (history := server.get(f"/history/{prompt_id}").get(prompt_id)):
        page.wait_for_timeout(300)
    assert history["status"]["status_str"] == "success", history["status"]["messages"][-1]
    assert ".mp4" in json.dumps(history["outputs"])
    texts = {key: text for key, text in history["prompt"][3]["keel_status"].items() if text}
    shown = "texts => texts.every(text => document.querySelector('.keel-panel').value.includes(text))"
    page.wait_for_function(shown, arg=list(texts.values()), polling=200)
    return texts, torch.load(server.folder / "decoded.pt").float()


@pytest.fixture
def panel(page):
    toggle_panel(page)
    yield page.locator(".keel-panel")
    toggle_panel(page)


@pytest.fixture
def switch_on(server):
    server.post("/settings", {"Keel.EveryModel": True})
    yield
    server.post("/settings", {"Keel.EveryModel": False})


def set_attention(page, attention):
    page.evaluate(f"{ALL_NODES}.filter(n => n.type == '{KEEL}').forEach(n => n.widgets[0].value = '{attention}')")


def distance(latent, expected):
    return float((latent - expected).norm() / expected.norm())


@pytest.mark.parametrize(("name", "models"), OFFICIAL.items())
def test_an_official_template_runs_by_the_switch_by_the_node_and_with_the_node_bypassed(
    server, page, panel, switch_on, tmp_path, name, models
):
    workflow = official(server, name)
    files = {file for directory, file, _ in downloads(workflow) if directory in ("diffusion_models", "checkpoints")}
    labels = re.compile(r"^\u25a0 (\S+) in \w*Sampler.* by (.*)$", re.MULTILINE)
    open_template(page, workflow)

    texts, by_switch = render(server, page)
    page.screenshot(path=tmp_path / "switch.png")
    assert len(texts) == models and all("Attention took" in text and "bypassed" not in text for text in texts.values())
    assert sorted(labels.findall(panel.input_value())) == [(file, "Keel's settings") for file in sorted(files)]

    page.evaluate(ADD_KEEL_NODES)
    set_attention(page, "keel int8")
    texts, by_node = render(server, page)
    page.screenshot(path=tmp_path / "node.png")
    assert len(texts) == models and all(text.startswith("Attention ran") and "INT8" in text for text in texts.values())
    assert sorted(file for file, origin in labels.findall(panel.input_value()) if "(Keel) #" in origin) == sorted(files)

    page.evaluate(f"{ALL_NODES}.filter(node => node.type == '{KEEL}').forEach(node => node.mode = 4)")
    texts, without = render(server, page)
    page.screenshot(path=tmp_path / "bypassed.png")
    assert list(texts.values()) == ["Keel was off for a model of this prompt, because its attention node is bypassed."]
    assert distance(by_switch, without) < distance(by_node, without) < 0.05  # On a CPU, `keel auto` takes PyTorch.


@pytest.mark.parametrize("name", EVERYDAY)
def test_an_everyday_template_opens_readable_and_renders(server, page, panel, tmp_path, name):
    workflow = read(name)
    for node in (node for node in workflow["nodes"] if node["type"] == "RandomNoise"):
        node["widgets_values"][0] = EVERYDAY.index(name)  # Once shrunk, two are alike, and ComfyUI would cache one.
    open_template(page, workflow)
    set_attention(page, "keel int8")
    texts, latent = render(server, page)
    page.screenshot(path=tmp_path / "rendered.png")
    assert set(texts) == {str(node["id"]) for node in workflow["nodes"] if node["type"] == KEEL}
    assert (
        all(text.startswith("Attention ran") and "INT8" in text for text in texts.values()) and latent.isfinite().all()
    )
    assert page.evaluate("app.canvas.low_quality") is False  # Else the canvas draws no text.


def test_the_fasth3_template_runs_the_trained_rule_if_the_host_loads_the_gate(
    server, page, panel, tmp_path, comfyui_path
):
    open_template(page, read("fasth3"))
    texts, latent = render(server, page)
    page.screenshot(path=tmp_path / "rendered.png")
    has_gate = "to_gate_compress" in (comfyui_path / "comfy/ldm/minimax/model.py").read_text(encoding="utf-8")
    assert ("on sparse" in texts["9"]) == ("assumes the 8-step V2" in texts["9"]) == has_gate
    assert "dropped" not in texts["9"] and latent.isfinite().all()


def test_the_comparison_template_shows_its_table_and_picture_on_the_node(server, page, panel, tmp_path):
    open_template(page, read("h3_compare"))
    set_attention(page, "keel int8")
    texts, _latent = render(server, page)
    assert set(texts) == {"9", "20", "21"} and texts["20"].startswith("Compared at steps 3, 5, 6 of 6")
    page.wait_for_function("app.rootGraph.getNodeById(20).imgs?.[0]?.naturalWidth == 1200", polling=200)
    toggle_panel(page)
    page.screenshot(path=tmp_path / "rendered.png")
    toggle_panel(page)
    assert page.evaluate("app.canvas.low_quality") is False


@pytest.mark.parametrize("name", OWN)
def test_a_template_opens_with_no_missing_node_or_bad_input(server, page, tmp_path, name):
    open_template(page, workflow := read(name))
    prompt = validated_prompt(server, page)
    page.screenshot(path=tmp_path / f"{name}.png")
    active = (node for node in workflow["nodes"] if node["mode"] == 0 and node["type"] != "MarkdownNote")
    assert {key: node.get("class_type") for key, node in prompt.items()} == {str(n["id"]): n["type"] for n in active}


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_workflow_validates_with_the_same_settings(server, page, name):
    page.evaluate("workflow => app.loadGraphData(workflow)", RELEASED[name])
    prompt, definitions = validated_prompt(server, page), server.get("/object_info")
    for node in (node for node in RELEASED[name]["nodes"] if node["type"].startswith("Keel") and node["mode"] == 0):
        optional = definitions[node["type"]]["input"].get("optional", {})
        defaults = {key: options["default"] for key, (_, options) in optional.items() if "default" in options}
        given = {key: value for key, value in prompt[str(node["id"])]["inputs"].items() if not isinstance(value, list)}
        assert given == defaults | keel_settings(node)


def test_the_template_browser_lists_the_everyday_ones_first_and_those_that_may_crash_last(page, tmp_path):
    page.evaluate("app.extensionManager.command.execute('Comfy.BrowseTemplates')")
    page.get_by_role("dialog").get_by_text("ComfyUI-Keel", exact=True).first.click()
    page.wait_for_function("document.querySelector('img[alt=h3_everyday]')?.naturalWidth", polling=200)
    page.screenshot(path=tmp_path / "templates.png")
    listed = list(dict.fromkeys(word for word in page.get_by_role("dialog").inner_text().split() if word in OWN))
    page.keyboard.press("Escape")
    assert sorted(listed) == OWN
    assert listed[0] == "h3_everyday" and all("lost_gpu" in name for name in listed[-3:])
