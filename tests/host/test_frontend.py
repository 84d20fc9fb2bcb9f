"""The nodes, their text and the settings in the real frontend. Screenshots are left in pytest's temporary folder."""

import json

import pytest
from comfy_browser import open_page, toggle_panel, wait_for_text
from comfy_server import ROOT, tiny_h3_graph, with_later_node, without_node
from saved_workflows import KEEL

ATTENTION_TEXTS = "app.rootGraph.findNodesByType('KeelModelAttentionBackend').map(n => n.widgets.at(-1).element.value)"


@pytest.fixture(scope="module")
def page(server):
    with open_page(server) as page:
        yield page


def open_workflow(page, name):
    """Fetch a workflow as the template browser does, and open it."""
    address = f"api/workflow_templates/ComfyUI-Keel/{name}.json"
    page.evaluate("async address => app.loadGraphData(await (await fetch(address)).json())", address)


def test_the_report_shows_on_the_node_and_one_shot_switches_reset(page, tmp_path):
    open_workflow(page, "diagnostics")
    switch = "app.rootGraph.findNodesByType('KeelAttentionDiagnostics')[0].widgets.find(w => w.name == 'lift_incident')"
    page.evaluate(f"{switch}.value = true; app.queuePrompt(0)")
    report = wait_for_text(page, "ComfyUI")
    page.wait_for_function("app.rootGraph.findNodesByType('PreviewImage')[0].imgs?.length")
    page.screenshot(path=tmp_path / "report.png")
    assert page.evaluate(f"{switch}.value") is False
    assert report.splitlines()[-1] not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")


def open_graph(page, graph, name, queue=True):
    """Open a prompt in a tab of its own."""
    text = json.dumps(graph)
    for number, key in enumerate(graph, 1):  # The frontend numbers its nodes.
        text = text.replace(f'"{key}": {{', f'"{number}": {{').replace(f'["{key}",', f'["{number}",')
    page.evaluate("([graph, name]) => app.loadApiJson(graph, name)", [json.loads(text), name])
    if queue:
        page.evaluate("app.queuePrompt(0)")


def test_the_status_is_live_keeps_to_its_tab_and_survives_a_reload(server, page, tmp_path):
    graph = with_later_node(tiny_h3_graph("keel int8", seed=99, safe_mode=False), "Pause")
    (server.folder / "pause").touch()
    try:
        open_graph(page, graph, "first")
        assert "safe_mode is off" in wait_for_text(page, "Attention took")
        page.reload()
        assert wait_for_text(page, "Attention took").startswith("Sampling...")
        page.screenshot(path=tmp_path / "live.png")
        open_graph(page, graph, "second", queue=False)
    finally:
        (server.folder / "pause").unlink()
    page.wait_for_function("app.ui.lastQueueSize == 0")
    assert page.evaluate(ATTENTION_TEXTS) == [""]
    page.locator(".workflow-label", has_text="first").click()
    page.wait_for_function(f"{ATTENTION_TEXTS}.every(text => text && !text.includes('Sampling...'))")
    (prompt,) = server.get("/history?max_items=1").values()
    assert page.evaluate(ATTENTION_TEXTS) == [prompt["prompt"][3]["keel_status"]["2"]]
    page.screenshot(path=tmp_path / "status.png")
    assert "Attention took" not in page.evaluate("JSON.stringify(app.rootGraph.serialize())")


def test_a_bypass_shows_on_the_node(page, tmp_path):
    graph = with_later_node(tiny_h3_graph("keel int8", seed=98), "ModelAttentionBackend", attention="pytorch attention")
    open_graph(page, graph, "bypassed")
    assert "later in the chain" in wait_for_text(page, "Keel was bypassed")
    page.screenshot(path=tmp_path / "bypassed.png")


@pytest.fixture
def default_settings(server):
    yield
    server.post("/settings", {"Keel.EveryModel": False, "Keel.SparseTolerance": 0, "Keel.LowMemory": "auto"})


def test_the_settings_reach_every_model_which_reports_in_the_bottom_panel(server, page, default_settings, tmp_path):
    page.evaluate("app.extensionManager.command.execute('Comfy.ShowSettingsDialog')")
    dialog = page.get_by_role("dialog")
    dialog.get_by_text("Keel", exact=True).click()
    assert not dialog.get_by_role("switch").is_checked()
    try:
        with page.expect_response("**/settings/Keel.EveryModel"):
            dialog.get_by_role("switch").click()
        with page.expect_response("**/settings/Keel.SparseTolerance"):
            dialog.get_by_role("spinbutton").select_text()
            page.keyboard.type("0.05\n")
        with page.expect_response("**/settings/Keel.LowMemory"):
            dialog.get_by_text("auto", exact=True).click()
            page.get_by_role("option", name="on", exact=True).click()
    finally:
        page.screenshot(path=tmp_path / "settings.png")
        dialog.get_by_role("button", name="Close").first.click()
    toggle_panel(page)
    open_graph(page, without_node(tiny_h3_graph("", seed=97)), "switched")
    text = wait_for_text(page, "Attention Diagnostics (Keel) #")
    page.screenshot(path=tmp_path / "panel.png")
    assert "TinyH3 #1 in KSampler #4, by Keel's settings" in text and "Attention took" in text
    (prompt,) = server.get("/history?max_items=1").values()
    added = prompt["prompt"][2]["keel-switch-1-0"]["inputs"]
    assert (added["sparse_tolerance"], added["low_memory"]) == (0.05, "on")
    toggle_panel(page)


@pytest.mark.parametrize("word", ["sparse", "sage", "int8", "vram"])
def test_the_search_finds_the_node(page, word):
    page.evaluate("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
    page.get_by_role("dialog").get_by_role("combobox").fill(word)
    try:
        page.get_by_role("option").filter(has_text="Model Attention Backend (Keel)").wait_for(timeout=30_000)
    finally:
        page.keyboard.press("Escape")


def test_a_share_typed_as_a_percentage_is_pointed_out(page):
    open_graph(page, tiny_h3_graph("keel int8"), "typed", queue=False)
    script = f"""const node = app.rootGraph.findNodesByType('{KEEL}')[0];
        node.widgets.find(each => each.name == 'sparse_tolerance').setValue(5, {{node, canvas: app.canvas}})"""
    page.evaluate(script)
    assert "for 5%, type 0.05" in page.get_by_text("sparse_tolerance is now 1, which means 100%").first.inner_text()


@pytest.mark.parametrize("node_type", sorted(path.stem for path in ROOT.glob("web/docs/*.md")))
def test_a_help_page_fits_its_panel(page, tmp_path, node_type):
    open_workflow(page, "diagnostics")
    page.evaluate("type => app.canvas.selectItems([app.rootGraph.add(LiteGraph.createNode(type))])", node_type)
    if not (tab := page.get_by_role("tab", name="Info")).is_visible():
        page.get_by_label("Toggle properties panel").first.click()
    tab.click()
    content = page.locator(".markdown-content, .comfy-markdown-content", has_text="(Keel)")
    clipped = "page => [page, ...page.querySelectorAll('*')].filter(x => x.scrollWidth > x.clientWidth + 1).length"
    assert content.evaluate(clipped) == 0
    page.screenshot(path=tmp_path / "help.png")


def test_text_stays_text(page):
    open_workflow(page, "diagnostics")
    markup = "<b id=injected>bold</b></textarea>"
    node = page.evaluate("String(app.rootGraph.findNodesByType('KeelAttentionDiagnostics')[0].id)")
    status = {"node": node, "text": markup, "workflow": page.evaluate("app.rootGraph.id")}
    page.evaluate("detail => app.api.dispatchCustomEvent('keel.status', detail)", status)
    assert wait_for_text(page, "bold") == markup
    assert page.locator("#injected").count() == 0


def test_an_alert_from_a_node_that_is_out_of_sight_pops_up_once(page):
    status = {"node": "12:7", "text": "", "alerts": ["<b>An alert</b>"], "workflow": page.evaluate("app.rootGraph.id")}
    page.evaluate("detail => [1, 2].forEach(() => app.api.dispatchCustomEvent('keel.status', detail))", status)
    page.get_by_text("<b>An alert</b>").first.wait_for()
    assert page.get_by_role("alert").get_by_text("<b>An alert</b>").count() == 1
