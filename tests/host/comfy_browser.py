"""ComfyUI's real frontend in headless Chromium. Needs the `playwright` package, and `chromium` on PATH."""

import shutil
from contextlib import contextmanager

import pytest

READY = "window.app?.extensionManager?.workflow?.activeWorkflow && !app.extensionManager.spinner && app.api.clientId"
SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.Minimap.Visible": False,
    "Comfy.RightSidePanel.IsOpen": False,  # A help page opens it, and the server remembers that.
    "LiteGraph.Canvas.MaximumFps": 4,
}


@contextmanager
def open_page(server):
    playwright = pytest.importorskip("playwright.sync_api")
    if not shutil.which("chromium"):
        pytest.skip("needs chromium on PATH")
    server.post("/settings", SETTINGS)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1800, "height": 1000}, reduced_motion="reduce")
        page.set_default_timeout(180_000)
        page.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
        page.goto(server.url)
        page.wait_for_function(READY, polling=200)
        page.set_default_timeout(60_000)
        yield page


def wait_for_text(page, part):
    """The text of the first of Keel's boxes that holds `part`, once it is in sight."""
    script = "part => [...document.querySelectorAll('.keel-text')].find(b => b.value.includes(part) && b.offsetHeight)"
    return page.wait_for_function(script, arg=part, polling=200).as_element().input_value()


def toggle_panel(page):
    page.evaluate("app.extensionManager.command.execute('Workspace.ToggleBottomPanelTab.keel')")
