"""All of H3 through a real ComfyUI's queue, on a large card that is made to act as a small one.

    COMFYUI_PATH=/path/to/ComfyUI python benchmarks/streaming_card.py [long crowded out-of-memory] [-- ComfyUI's flags]

long           A step of 50 seconds at 720p.
crowded        A clip that fits whole on the idle card, and then while another program holds 5 GB.
out-of-memory  Beside that program, a whole and a streamed step that cannot fit, each followed by a short clip.

This process plays the desktop and the other program: it fills the card until only --free is left. The server loads
this file as a plugin, which tells it that the card has --total, and gives it random INT8 weights with a LoRA.
"""

import argparse
import functools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import torch

HERE = Path(__file__).resolve()
TOTAL = "KEEL_BENCHMARK_CARD_BYTES"
LONG, MEDIUM, SHORT = (1280, 736, 1212), (1344, 768, 328), (864, 480, 124)
# Each prompt's size, `low_memory`, the GB that another program holds, and how it must end.
SCENES = {
    "long": [(LONG, "auto", 0, "streamed")],
    "crowded": [(MEDIUM, "auto", 0, "whole"), (MEDIUM, "auto", 5, "streamed")],
    "out-of-memory": [
        (MEDIUM, "off", 5, "error"),
        (SHORT, "auto", 5, "whole"),
        (LONG, "auto", 6, "error"),
        (SHORT, "auto", 5, "whole"),
    ],
}


@functools.cache
def random_model(blocks: int, tiny: bool) -> Any:
    import streaming_models as models

    return models.with_lora(models.random_h3(models.TINY_H3 if tiny else models.H3, blocks, "int8"), 64)


class Step:
    """The server's one node."""

    FUNCTION, OUTPUT_NODE = "run", True
    RETURN_TYPES: ClassVar = ()

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"job": ("STRING",)}}

    def run(self, job: str) -> dict[str, Any]:
        import comfy.model_management
        import streaming_models as models

        import nodes
        from keel_attention import safety

        given = argparse.Namespace(**json.loads(job))
        model = random_model(given.blocks, given.tiny)
        if "size" not in given:
            safety.wait_for_self_tests(0)  # Their process takes some of the card.
            comfy.model_management.unload_all_models()
            comfy.model_management.soft_empty_cache()
            return {"ui": {"row": [{}]}}
        node = nodes.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()  # type: ignore[attr-defined]
        with models.sparse_inputs(given.density) as inputs:
            model = node.patch(model, "keel int8", node_id="1", low_memory=given.mode, **inputs)[0]
            run = models.measure(model, given.size, steps=1)
        if not run.latent.isfinite().all():
            raise ArithmeticError("The latent is not finite.")
        row = {"seconds": round(run.seconds[0], 1), "peak_mb": round(run.peak / 1e6), "compiled": run.planned > 0}
        return {"ui": {"row": [row | {"dynamic_vram": model.is_dynamic()}]}}


def act_as_small_card(total: int) -> None:
    import comfy.memory_management
    import comfy_aimdo.control

    real_info = torch.cuda.mem_get_info
    torch.cuda.mem_get_info = lambda device=None: (real_info(device)[0], total)
    if comfy.memory_management.aimdo_enabled:
        # It asks the driver for the card's size, so the rest of that is given to it as room to leave alone.
        comfy_aimdo.control.init(simple_vram_headroom=real_info()[1] - total + (256 << 20), nvml_pressure=True)


class Server:
    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        (folder / "custom_nodes").mkdir()
        (folder / "custom_nodes/keel").symlink_to(HERE.parents[1])
        (folder / "custom_nodes" / HERE.name).symlink_to(HERE)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._model = {"blocks": args.blocks, "density": args.density, "tiny": args.tiny}
        self._url = f"http://127.0.0.1:{port}"
        main = Path(os.environ["COMFYUI_PATH"], "main.py")
        flags = ["--port", str(port), "--base-directory", str(folder), "--database-url", "sqlite:///:memory:"]
        flags += ["--disable-api-nodes", *["--cpu"] * args.tiny, *args.flags]
        environment = os.environ | {TOTAL: str(int(args.total * 1e9)), "KEEL_HOME": str(folder / "keel")}
        self.process = subprocess.Popen([sys.executable, "-u", main, *flags], env=environment, stdout=sys.stderr)
        self.wait_for(lambda: self._ask("/queue"))

    def _ask(self, path: str, data: Any = None) -> Any:
        with urllib.request.urlopen(self._url + path, data and json.dumps(data).encode()) as answer:
            return json.load(answer)

    def wait_for(self, ask: Callable[[], Any]) -> Any:
        while self.process.poll() is None:
            with suppress(OSError):
                if answer := ask():
                    return answer
            time.sleep(0.1)
        sys.exit(f"ComfyUI ended with {self.process.returncode}.")

    def run(self, **job: Any) -> dict[str, Any]:
        """Without a size, the job only makes the model, and takes it off the card."""
        job |= self._model | {"time": time.time()}
        prompt = {"1": {"class_type": "Step", "inputs": {"job": json.dumps(job)}}}
        name = self._ask("/prompt", {"prompt": prompt})["prompt_id"]
        entry = self.wait_for(lambda: self._ask(f"/history/{name}"))[name]
        text = " ".join(entry["prompt"][3].get("keel_status", {}).get("1", "").split())
        for kind, data in entry["status"]["messages"]:
            if kind == "execution_error":
                return {"ended": "error", "error": " ".join(data["exception_message"].split()), "text": text}
        ended = "streamed" if "blocks are streamed" in text else "whole"
        return {"ended": ended, **entry["outputs"]["1"]["row"][0], "text": text}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", nargs="*", default=list(SCENES))
    parser.add_argument("--total", type=float, default=16, help="GB")
    parser.add_argument("--free", type=float, default=14, help="GB, beside the idle server")
    parser.add_argument("--blocks", type=int, default=50)
    parser.add_argument("--density", type=float, default=0.1, help="of sparse attention; 1 is dense")
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, to try the script out")
    if "COMFYUI_PATH" not in os.environ:
        parser.error("set COMFYUI_PATH to a ComfyUI checkout, 0.33 or later")
    end = [*sys.argv, "--"].index("--")
    return parser.parse_args(sys.argv[1:end], argparse.Namespace(flags=sys.argv[end + 1 :]))


def play(server: Server, args: argparse.Namespace) -> bool:
    """Whether every prompt ended as it must."""

    def free() -> float:
        return args.free * 1e9 if args.tiny else torch.cuda.mem_get_info()[0]

    def hold(size: float) -> torch.Tensor:
        return torch.empty(0) if args.tiny else torch.empty(int(size), dtype=torch.uint8, device="cuda")

    held, passed = [hold(free() - args.free * 1e9), hold(0)], True
    for scene in args.scenes:
        for size, mode, others, expected in SCENES[scene]:
            if held[1].nbytes != others * 1e9:
                held.pop()
                torch.cuda.empty_cache()
                server.run()  # Or its weights would keep the other program out.
                held.append(hold(others * 1e9))
            row = {"scene": scene, "size": size, "mode": mode, "others_gb": others, "free_gb": round(free() / 1e9, 1)}
            row |= {"expected": expected} | server.run(size=(64, 64, 22) if args.tiny else size, mode=mode)
            passed &= row["ended"] == expected
            print(json.dumps(row), flush=True)
    return passed


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder), args)
        try:
            server.run()
            return int(not (play(server, args) or args.tiny))
        finally:
            server.process.kill()
            server.process.wait()


if __name__ == "__main__":
    sys.exit(main())
elif TOTAL in os.environ:
    NODE_CLASS_MAPPINGS = {"Step": Step}
    sys.path.append(str(HERE.parent))
    if torch.cuda.is_available():
        act_as_small_card(int(os.environ[TOTAL]))
