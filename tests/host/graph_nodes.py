"""A plugin whose nodes let a real ComfyUI sample H3 without its weights."""

import logging
import runpy
import time
from pathlib import Path

import execution
import folder_paths
from aiohttp import web
from comfy_execution.cache_provider import _get_cache_providers
from server import PromptServer

h3_step = runpy.run_path(str(Path(__file__).resolve().parents[2] / "benchmarks" / "h3_step.py"))


def define(function, inputs, outputs):
    attributes = {"FUNCTION": "run", "RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs, "run": staticmethod(function)}
    return type(function.__name__, (), attributes | {"INPUT_TYPES": staticmethod(lambda: {"required": inputs})})


def load():
    return (h3_step["random_h3"](2, h3_step["TINY"]),)


def encode(model, log):
    for line in log.splitlines():
        if line.startswith("raise "):
            raise RuntimeError(line.removeprefix("raise "))
        logging.error(line)
    return (h3_step["random_conditioning"](model, 16),)


def values(latent):
    return {"ui": {"values": latent["samples"].unbind()[0].flatten().tolist()}}


def pause(model):
    """Holds sampling before its last step for as long as the server's folder has a file named `pause`."""

    def wait(arguments):
        due = arguments["sigma"] == arguments["model_options"]["transformer_options"]["sample_sigmas"][-3]
        while due and Path(folder_paths.base_path, "pause").exists():
            time.sleep(0.05)
        return arguments["denoised"]

    model = model.clone()
    model.set_model_sampler_post_cfg_function(wait)
    return (model,)


def flight_events(after):
    from keel_attention.diagnostics import history

    return {"ui": {"events": history.flight()["events"], "cache_providers": [len(_get_cache_providers())]}}


@PromptServer.instance.routes.post("/test/validate")
async def validate(request):
    """ComfyUI's own check of a prompt, without running it."""
    valid, _error, _outputs, node_errors = await execution.validate_prompt("test", await request.json(), None)
    return web.json_response({"valid": valid, "node_errors": node_errors})


NODE_CLASS_MAPPINGS = {
    "TinyH3": define(load, {}, ("MODEL",)),
    "TinyTextEncoder": define(encode, {"model": ("MODEL",), "log": ("STRING",)}, ("CONDITIONING",)),
    "VideoLatentValues": define(values, {"latent": ("LATENT",)}, ()),
    "Pause": define(pause, {"model": ("MODEL",)}, ("MODEL",)),
    "FlightEvents": define(flight_events, {"after": ("LATENT",)}, ()),
}
