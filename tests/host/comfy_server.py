"""A real ComfyUI server on the CPU, with Keel and the test nodes installed, and a client for it."""

import asyncio
import json
import os
import socket
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Run:
    """What the browser would have been told about one prompt."""

    prompt_id: str = ""
    ending: str = ""
    cached: list = field(default_factory=list)
    outputs: dict = field(default_factory=dict)
    status: dict = field(default_factory=dict)

    def note(self, event, data):
        if event == "execution_cached":
            self.cached = data["nodes"]
        elif event == "executed":
            self.outputs[data["node"]] = data["output"]
        elif event == "keel.status":
            self.status[data["node"]] = data["text"]
        elif event in ("execution_success", "execution_interrupted", "execution_error"):
            self.ending = f"{event.removeprefix('execution_')} {data.get('exception_message', '')}".strip()

    def text(self, node):
        return self.outputs[node]["text"][0]


class ComfyServer:
    def __init__(self, comfyui, folder, plugin=ROOT, environment=None):
        self.folder = folder
        self.log = folder / "console.log"
        (folder / "custom_nodes").mkdir(exist_ok=True)
        test_plugins = {name: Path(__file__).with_name(name) for name in ("graph_nodes.py", "tiny_weights.py")}
        for name, target in {"ComfyUI-Keel": plugin, **test_plugins}.items():
            (folder / "custom_nodes" / name).unlink(missing_ok=True)
            (folder / "custom_nodes" / name).symlink_to(target)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        flags = f"--cpu --disable-api-nodes --port {port} --database-url sqlite:///:memory: --base-directory".split()
        self._command = [sys.executable, "-u", comfyui / "main.py", *flags, folder]
        self._environment = os.environ | {"KEEL_HOME": str(folder / "keel")} | (environment or {})

    def __enter__(self):
        with self.log.open("wb") as log:
            self._process = subprocess.Popen(self._command, env=self._environment, stdout=log, stderr=log)
        while "To see the GUI" not in self.console():
            try:
                self._process.wait(0.2)
            except subprocess.TimeoutExpired:
                continue
            raise RuntimeError(f"ComfyUI did not start:\n{self.console()}")
        return self

    def __exit__(self, *_exception):
        self._process.kill()
        self._process.wait()

    def console(self):
        return self.log.read_text(encoding="utf-8", errors="replace")

    def get(self, path):
        with urllib.request.urlopen(self.url + path) as response:
            return json.load(response)

    def post(self, path, data):
        urllib.request.urlopen(self.url + path, json.dumps(data).encode()).close()

    def run(self, prompt, cancel_on=None):
        """Queue a prompt and wait for its end. Cancel is pressed at the first event named `cancel_on`."""
        thread = ThreadPoolExecutor(1)  # Playwright keeps an event loop running on the caller's.
        ending = thread.submit(asyncio.run, self._run(prompt, cancel_on))
        thread.shutdown(wait=False)
        return ending.result()

    async def _run(self, prompt, cancel_on):
        import aiohttp

        run = Run()
        async with (
            aiohttp.ClientSession(self.url) as session,
            session.ws_connect("/ws?clientId=test", max_msg_size=0) as events,
        ):
            answer = await (await session.post("/prompt", json={"prompt": prompt, "client_id": "test"})).json()
            if "error" in answer or answer["node_errors"]:
                return Run(ending=f"refused {answer}")
            run.prompt_id = answer["prompt_id"]
            async for message in events:
                if message.type != aiohttp.WSMsgType.TEXT:
                    continue
                event = message.json()
                run.note(event["type"], event["data"])
                if event["type"] == cancel_on:
                    await session.post("/interrupt")
                if run.ending and event["type"] == "executing":
                    break
        return run


def node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def tiny_h3_graph(attention, seed=0, steps=3, text="", **keel_inputs):
    """A 2-block H3 sampled through the node, then the diagnostics. The text encoder logs or raises `text`."""
    sampling = {
        "seed": seed,
        "steps": steps,
        "cfg": 1.0,
        "sampler_name": "euler",
        "scheduler": "simple",
        "denoise": 1.0,
    }
    switches = dict.fromkeys(("compare_backends", "tune", "lift_incident"), False)
    return {
        "model": node("TinyH3"),
        "keel": node(
            "KeelModelAttentionBackend", model=["model", 0], attention=attention, **{"safe_mode": True} | keel_inputs
        ),
        "text": node("TinyTextEncoder", model=["model", 0], log=text),
        "empty": node("EmptyMiniMaxH3LatentAV", width=192, height=128, length=22),
        "sampler": node(
            "KSampler",
            model=["keel", 0],
            positive=["text", 0],
            negative=["text", 0],
            latent_image=["empty", 0],
            **sampling,
        ),
        "video": node("VideoLatentValues", latent=["sampler", 0]),
        "report": node("KeelAttentionDiagnostics", after=["sampler", 0], **switches),
    }


def without_node(graph):
    """A `tiny_h3_graph` with no attention node."""
    del graph["keel"]
    graph["sampler"]["inputs"]["model"] = ["model", 0]
    return graph


def with_later_node(graph, class_type, **inputs):
    """A `tiny_h3_graph` with a node between Keel's and the sampler."""
    graph["later"] = node(class_type, model=[*graph["sampler"]["inputs"]["model"]], **inputs)
    graph["sampler"]["inputs"]["model"] = ["later", 0]
    return graph
