"""Plays ComfyUI's part round the plugin, on the stand-in or on the real ComfyUI that COMFYUI_PATH names."""

import asyncio
import importlib
import importlib.util
import os
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import torch
from comfy_server import ROOT


def load_host():
    sys.path.insert(0, os.environ.get("COMFYUI_PATH") or str(Path(__file__).with_name("stand_in")))
    importlib.import_module("comfy.cli_args").args.cpu = True
    for module in ("ldm.modules.attention", "model_management", "model_patcher", "patcher_extension", "utils"):
        importlib.import_module(f"comfy.{module}")
    return sys.modules["comfy"]


def load_plugin(folder=ROOT):
    """Import the plugin as ComfyUI does: under a name of the host's choosing."""
    spec = importlib.util.spec_from_file_location("keel_plugin", Path(folder, "__init__.py"))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def listen():
    """A dictionary that keeps the latest text sent to each node."""
    from server import PromptServer

    texts = {}

    def send_sync(event, data, _client):
        assert event == "keel.status"
        texts[data["node"]] = data["text"]

    queue = SimpleNamespace(mutex=threading.RLock(), currently_running={0: (0, "prompt", {}, {})})
    routes = SimpleNamespace(get=lambda _path: lambda handler: handler)
    PromptServer.instance = SimpleNamespace(
        client_id=None, send_sync=send_sync, prompt_queue=queue, routes=routes, add_on_prompt_handler=lambda _: None
    )
    return texts


def new_model(device="cpu", module=None):
    from comfy.model_patcher import ModelPatcher

    return ModelPatcher(
        module or torch.nn.Linear(1, 1), load_device=torch.device(device), offload_device=torch.device("cpu")
    )


def model_of(network_class):
    """A model whose network is an empty one of the given class."""
    model, network = new_model(), network_class.__new__(network_class)
    torch.nn.Module.__init__(network)
    model.model.diffusion_model = network
    return model


def call(model, *arguments, extra=None, **options):
    """Make an attention call as a layer of the model would."""
    from comfy.ldm.modules.attention import attention_pytorch

    transformer_options = model.model_options["transformer_options"] | (extra or {})
    return attention_pytorch(*arguments, transformer_options=transformer_options, **options)


def sample(model, sampler=lambda: None):
    """Run a function inside the model's sampling wrapper, as a sampler node would."""
    from comfy.patcher_extension import CallbacksMP, WrappersMP

    def load_and_sample():
        for callback in model.get_all_callbacks(CallbacksMP.ON_PRE_RUN):
            callback(model)
        return sampler()

    (wrapper,) = model.get_wrappers(WrappersMP.OUTER_SAMPLE, "keel")
    return wrapper(load_and_sample)


def evaluate(model, forward, extra=None, **conditions):
    """One evaluation of the model within a sampling run. `forward` is given the `transformer_options`."""
    from comfy.patcher_extension import CallbacksMP, WrappersMP

    options = {"transformer_options": model.model_options["transformer_options"] | (extra or {})}
    for callback in model.get_all_callbacks(CallbacksMP.ON_PREPARE_STATE):
        callback(model, None, options)

    def executor(*arguments, **_conditions):
        return forward(arguments[5])

    executor.class_obj = model.model
    (wrapper,) = model.get_wrappers(WrappersMP.APPLY_MODEL, "keel")
    return wrapper(executor, torch.zeros(1), None, **options, **conditions)


@contextmanager
def prompt(node_types=None, own_task=True):
    """Announce a prompt in the executor's order. Gives the function that announces a node.

    `node_types` gives each node's type, or the whole node.

    ComfyUI gives each prompt a task of its own. Programs that embed it await the executor from a longer one.
    """
    from comfy_execution import cache_provider, graph, progress

    node_types = node_types or {"6": "CLIPTextEncode", "7": "KeelModelAttentionBackend"}
    ended = asyncio.Event()

    async def execute_async():
        for provider in cache_provider._get_cache_providers():
            provider.on_prompt_start("prompt")
        nodes = {node: {"class_type": its} if isinstance(its, str) else its for node, its in node_types.items()}
        progress.reset_progress_state("prompt", graph.DynamicPrompt(nodes))
        await ended.wait()
        for provider in cache_provider._get_cache_providers():
            provider.on_prompt_end("prompt")

    async def worker():
        await execute_async()

    with closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(execute_async() if own_task else worker())
        loop.run_until_complete(asyncio.sleep(0))
        try:
            yield progress.get_progress_state().start_progress
        finally:
            ended.set()
            loop.run_until_complete(task)
