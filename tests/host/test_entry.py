"""The plugin's start, in a fresh process, from sound and from damaged installs."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from comfy_server import ROOT

pytestmark = pytest.mark.windows
NODES = len(list(ROOT.glob("web/docs/*.md")))  # Each has a help page.
RENDER = """
import json, os, sys, torch
sys.path.insert(0, os.getcwd())  # A portable Python leaves it out.
import hosting
hosting.load_host()
shown, search_path = hosting.listen(), list(sys.path)
plugin = hosting.load_plugin(sys.argv[1])
facts = {"nodes": len(plugin.NODE_CLASS_MAPPINGS), "added_to_path": [x for x in sys.path if x not in search_path]}
if facts["nodes"]:
    model, q = hosting.new_model(), torch.randn(1, 200, 128)
    (patched,) = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]().patch(model, "keel int8", node_id="7")
    with hosting.prompt():
        result = hosting.sample(patched, lambda: hosting.call(patched, q, q, q, 2))
    facts["exact"] = torch.allclose(result, hosting.call(model, q, q, q, 2), atol=1e-5)
    facts["status"] = shown["7"]
    diagnostics = plugin.NODE_CLASS_MAPPINGS["KeelAttentionDiagnostics"]()
    facts["report"] = diagnostics.report(compare_backends=True)["result"][0]
    facts["packages"] = {name: sys.modules[name].__file__ for name in sys.modules if name.endswith("keel_attention")}
print(json.dumps(facts))
"""


@pytest.fixture
def install(tmp_path):
    folder = tmp_path / "custom nodes" / "ComfyUI-Keel \u00e9"
    for package in ("nodes", "keel_attention"):
        shutil.copytree(ROOT / package, folder / package)
    for file in ("__init__.py", "install.py"):
        shutil.copy(ROOT / file, folder)
    return folder


def start(install):
    environment = os.environ | {"KEEL_HOME": str(install.parent / "state")}
    command = [sys.executable, "-c", RENDER, install]
    process = subprocess.run(command, cwd=Path(__file__).parent, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout.splitlines()[-1]), process.stderr


def test_the_package_is_imported_once_and_the_plugin_stays_off_the_path(install):
    facts, _log = start(install)
    assert facts["packages"] == {"keel_attention": str(install / "keel_attention" / "__init__.py")}
    assert str(install) not in facts["added_to_path"]
    assert facts["nodes"] == NODES and not facts["exact"]


@pytest.mark.parametrize(
    "kept",
    [pytest.param(None, marks=pytest.mark.once), pytest.param(0, marks=pytest.mark.once), 0.5],
    ids=["deleted", "empty", "truncated"],
)
def test_a_damaged_native_module_leaves_pytorch_attention_and_says_how_to_repair_it(install, kept):
    for module in [*install.glob("keel_attention/_native*.so"), *install.glob("keel_attention/_native*.pyd")]:
        module.unlink() if kept is None else os.truncate(module, int(kept * module.stat().st_size))
    facts, log = start(install)
    assert facts["nodes"] == NODES and facts["exact"]
    assert all("install.py" in text for text in (facts["status"], facts["report"], log))


@pytest.mark.once
def test_missing_files_do_not_fail_the_hosts_start(install):
    shutil.rmtree(install / "keel_attention")
    facts, log = start(install)
    assert facts["nodes"] == 0 and "Keel could not start" in log
