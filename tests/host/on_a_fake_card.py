"""Starts the plugin in a child process whose ComfyUI believes that it has one card, the fake driver's."""

import hosting
import torch

comfy = hosting.load_host()
shown = hosting.listen()
comfy.model_management.get_torch_device = lambda: torch.device("cuda", 0)
comfy.model_management.get_all_torch_devices = lambda: [torch.device("cuda", 0)]
progress = []
comfy.utils.PROGRESS_BAR_HOOK = lambda done, total, *_preview, **_node: progress.append((done, total))
kitchen_calls = []


def _kitchen(*arguments, **options):
    kitchen_calls.append(arguments)
    return comfy.ldm.modules.attention.attention_pytorch(*arguments, **options)


comfy.ldm.modules.attention.REGISTERED_ATTENTION_FUNCTIONS["comfy_kitchen_int8"] = _kitchen
plugin = hosting.load_plugin()
plugin.nodes.attention.adapter.gpu_of = lambda _tensor: 0  # The tensors themselves stay on the CPU.


def render(attention, safe_mode=True, then=lambda: None):
    """One prompt with one attention call, followed by `then`. Gives the text on the node."""
    node = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()
    (model,) = node.patch(hosting.new_model("cuda"), attention, safe_mode, node_id="7")
    with hosting.prompt():
        hosting.sample(model, lambda: (hosting.call(model, *torch.randn(3, 1, 8, 128), 2), then()))
    return shown["7"]


def diagnostics(**switches):
    return plugin.NODE_CLASS_MAPPINGS["KeelAttentionDiagnostics"]().report(**switches)["ui"]["text"][0]
