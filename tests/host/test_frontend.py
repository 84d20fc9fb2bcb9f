"""The workflows and the nodes' text in ComfyUI's real frontend, in headless Chromium.

Needs COMFYUI_PATH, the `playwright` package, and `chromium` on PATH. Screenshots are left in pytest's temporary folder.
"""

import json
import shutil

import pytest
from comfy_server import ROOT, tiny_h3_graph

WORKFLOWS = sorted(ROOT.glob("workflows/*.json"))


@pytest.fixture(scope="module")
def page(server, comfyui_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    shutil.copytree(comfyui_path / "input", server.folder / "input", dirs_exist_ok=True)
    for node in json.loads((ROOT / "workflows" / "h3_everyday.json").read_bytes())["nodes"]:
        for model in node["properties"].get("models", ()):
            (server.folder / "models" / model["directory"]).mkdir(parents=True, exist_ok=True)
            (server.folder / "models" / model["directory"] / model["name"]).touch()
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1800, "height": 1000})
        page.set_default_timeout(300_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.request.post(
            f"{server.url}/settings", data={"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False}
        )
        page.goto(server.url)
        page.wait_for_function("window.app?.extensionManager?.workflow?.activeWorkflow")
        yield page


def open_workflow(page, name):
    """Fetch a workflow as the template browser does, and open it."""
    address = f"api/workflow_templates/ComfyUI-Keel/{name}.json"
    page.evaluate("async address => app.loadGraphData(await (await fetch(address)).json())", address)


def wait_for_text(page, part):
    script = "part => [...document.querySelectorAll('.keel-text')].find(box => box.value.includes(part))"
    box = page.wait_for_function(script, arg=part).as_element()
    box.wait_for_element_state("visible")
    return box.input_value()


def test_the_template_browser_lists_every_workflow(server):
    assert sorted(server.get("/workflow_templates")["ComfyUI-Keel"]) == [path.stem for path in WORKFLOWS]


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_a_workflow_opens_with_no_missing_node_or_bad_input(server, page, path, tmp_path):
    open_workflow(page, path.stem)
    prompt = page.evaluate("async () => (await app.graphToPrompt()).output")
    page.screenshot(path=tmp_path / f"{path.stem}.png")
    saved = json.loads(path.read_bytes())["nodes"]
    active = {str(node["id"]): node["type"] for node in saved if node["mode"] == 0 and node["type"] != "MarkdownNote"}
    assert {key: node.get("class_type") for key, node in prompt.items()} == active
    assert page.evaluate("app.rootGraph.nodes.filter(node => node.has_errors).map(node => node.type)") == []
    verdict = page.request.post(f"{server.url}/test/validate", data=prompt).json()
    assert verdict == {"valid": True, "node_errors": {}}


def test_the_report_shows_on_the_node_and_one_shot_switches_reset(page, tmp_path):
    open_workflow(page, "diagnostics")
    switch = "app.rootGraph.findNodesByType('KeelAttentionDiagnostics')[0].widgets.find(w => w.name == 'lift_incident')"
    page.evaluate(f"{switch}.value = true; app.queuePrompt(0)")
    report = wait_for_text(page, "ComfyUI")
    page.wait_for_function("app.rootGraph.findNodesByType('PreviewImage')[0].imgs?.length")
    page.screenshot(path=tmp_path / "report.png")
    assert page.evaluate(f"{switch}.value") is False
    assert report.splitlines()[-1] not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")


def test_the_attention_node_says_what_ran(page, tmp_path):
    graph = json.dumps(tiny_h3_graph("keel int8", seed=99, safe_mode=False))
    for number, name in enumerate(json.loads(graph), 1):  # The frontend numbers its nodes.
        graph = graph.replace(f'"{name}": {{', f'"{number}": {{').replace(f'["{name}",', f'["{number}",')
    page.evaluate(
        "async graph => { await app.loadApiJson(graph, 'tiny'); await app.queuePrompt(0) }", json.loads(graph)
    )
    assert "safe_mode is off" in wait_for_text(page, "6 on int8")
    page.screenshot(path=tmp_path / "status.png")


def test_text_stays_text(page):
    open_workflow(page, "diagnostics")
    markup = "<b id=injected>bold</b></textarea>"
    node = page.evaluate("app.rootGraph.findNodesByType('KeelAttentionDiagnostics')[0].id")
    page.evaluate("detail => app.api.dispatchCustomEvent('keel.status', detail)", {"node": node, "text": markup})
    assert wait_for_text(page, "bold") == markup
    assert page.locator("#injected").count() == 0
