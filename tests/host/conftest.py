import os
from pathlib import Path

import hosting
import pytest
import torch
from comfy_server import ComfyServer


@pytest.fixture(scope="session")
def comfy():
    return hosting.load_host()


@pytest.fixture(scope="session")
def host(comfy):
    """ComfyUI's attention module."""
    return comfy.ldm.modules.attention


@pytest.fixture(scope="session")
def plugin(comfy):
    return hosting.load_plugin()


@pytest.fixture
def model(comfy):
    return hosting.new_model()


@pytest.fixture
def patch(plugin, model):
    """Run the attention node, as node 7 of a graph."""

    def run(attention="keel int8", model=model, **inputs):
        node = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()
        return node.patch(model, attention, node_id="7", **inputs)[0]

    return run


@pytest.fixture
def qkv():
    """Two heads of 64 in the [batch, rows, heads * dim] layout."""
    return torch.randn(3, 2, 200, 128, generator=torch.Generator().manual_seed(0)).unbind()


@pytest.fixture
def asked(plugin, monkeypatch):
    """The `sparse` of each call that has one."""
    import keel_attention

    requests, attend = [], keel_attention.attend

    def noting(*tensors, sparse, **options):
        requests.extend(filter(None, [sparse]))
        return attend(*tensors, sparse=sparse, **options)

    monkeypatch.setattr(keel_attention, "attend", noting)
    return requests


@pytest.fixture
def node_classes(comfy, monkeypatch):
    """ComfyUI's table of nodes, empty."""
    classes = {}
    monkeypatch.setattr("nodes.NODE_CLASS_MAPPINGS", classes)
    return classes


@pytest.fixture
def shown(comfy):
    return hosting.listen()


@pytest.fixture(scope="session")
def comfyui_path():
    if not os.environ.get("COMFYUI_PATH"):
        pytest.skip("needs a real ComfyUI: set COMFYUI_PATH")
    return Path(os.environ["COMFYUI_PATH"])


@pytest.fixture(scope="session")
def server(comfyui_path, tmp_path_factory):
    with ComfyServer(comfyui_path, tmp_path_factory.mktemp("comfyui")) as running:
        yield running
