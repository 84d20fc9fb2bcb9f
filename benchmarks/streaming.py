"""`low_memory` on against off, on ComfyUI's own model code at full width with random weights.

    COMFYUI_PATH=/path/to/ComfyUI python benchmarks/streaming.py [h3 sparse wan ltx estimates accuracy clips]

h3         A step's time and peak at three sizes, on `keel int8`, for bf16 weights and for INT8 weights with a LoRA.
sparse     The same under sparse attention.
wan        A step of Wan 14B at 720p and 81 frames.
ltx        A step of LTX-2 at 1080p and 10 seconds, without guides and with two.
estimates  Keel's estimate against the peak: in float32, without comfy-kitchen's kernels, and with parts left whole.
accuracy   The latent's distance from a float32 run's, on PyTorch attention.
clips      The longest clip by card and resolution, from the estimate that `auto` uses. It needs no GPU.
"""

import argparse
import functools
import json
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

Size = tuple[int, int, int]
Rows = Iterator[dict[str, Any]]

H3_SIZES: dict[int, Size] = {30_226: (864, 480, 243), 109_216: (1344, 768, 362), 332_736: (1280, 736, 1212)}
SIZES: dict[str, Size] = {"h3": H3_SIZES[109_216], "wan": (1280, 720, 81), "ltx": (1920, 1088, 241)}
SLOWER_TARGETS = {30_226: 8, 109_216: 3, 332_736: 3}
TINY_SIZE = (128, 64, 25)
CARDS_GIB = (8, 12, 16, 24, 32)
# For each model, a layer of each part. A hook on it leaves that part whole.
PART_LAYERS = {
    "h3": ("blocks.0.attn.out_proj", "blocks.0.mlp.fc1", "blocks.0.norm2", "final_layer.norm"),
    "wan": ("blocks.0.self_attn.o", "blocks.0.cross_attn.o", "blocks.0.norm3"),
    "ltx": ("transformer_blocks.0.attn1.to_v", "transformer_blocks.0.audio_ff", "norm_out"),
}


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        import streaming_models
        from h3_step import import_plugin

        self._models, self._args, plugin = streaming_models, args, import_plugin()
        self._streaming, self._node = plugin.nodes.streaming, plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()
        self.model = functools.lru_cache(2)(self._load)

    def _load(self, family: str, weights: str, **options: Any) -> Any:
        sizes = getattr(self._models, "TINY_" * self._args.tiny + family.upper())
        model = getattr(self._models, f"random_{family}")(sizes, self._args.blocks, weights, **options)
        return self._models.with_lora(model, rank=64) if (family, weights) == ("h3", "int8") else model

    def run(
        self, model: Any, size: Size, steps: int, guides: int = 0, attention: str = "keel int8", **inputs: Any
    ) -> Any:
        import comfy.model_prefetch

        patched = self._node.patch(model, attention, **inputs)[0]
        run = self._models.measure(patched, TINY_SIZE if self._args.tiny else size, steps, guides)
        comfy.model_prefetch.cleanup_prefetch_queues()  # As ComfyUI does after each node.
        return run

    def streamed(self, *arguments: Any, **inputs: Any) -> tuple[Any, Any]:
        """A run, and its plan."""
        kind = self._streaming.plan.Plan
        with mock.patch.object(kind, "check", autospec=True, side_effect=kind.check) as check:
            return self.run(*arguments, low_memory="on", **inputs), check.call_args.args[0]

    def compare(self, model: Any, size: Size, steps: int, **inputs: Any) -> dict[str, Any]:
        """The fastest step after the first. The model compiler records the second anew."""
        off, (on, plan) = (
            self.run(model, size, steps, low_memory="off", **inputs),
            self.streamed(model, size, steps, **inputs),
        )
        off_ms, on_ms = (1000 * min(run.seconds[1:]) for run in (off, on))
        return {
            "off_ms": round(off_ms, 1),
            "on_ms": round(on_ms, 1),
            "slower_percent": round(100 * (on_ms / off_ms - 1), 1),
            "steps_ms": [[round(1000 * seconds) for seconds in run.seconds] for run in (off, on)],
            "host_ms": [round(1000 * min(run.host_seconds[1:])) for run in (off, on)],
            "off_peak_mb": round(off.peak / 1e6),
            "off_estimate_mb": round(plan.render.whole_need / 1e6),
            **against_estimate(on, plan),
            "difference_percent": distance(on.latent, off.latent),
        }

    def _h3_rows(self, formats: list[str], **inputs: Any) -> Rows:
        for weights in formats:
            for rows in self._args.rows:
                steps = 5 if rows < 50_000 else 3
                found = self.compare(self.model("h3", weights), H3_SIZES[rows], steps, **inputs)
                targets = {"peak_target_mb": round(rows * 0.028 + 500), "slower_target": SLOWER_TARGETS[rows]}
                yield {"weights": weights, "rows": rows, **found, **({} if inputs else targets)}

    def h3(self) -> Rows:
        return self._h3_rows(self._args.weights)

    def sparse(self) -> Rows:
        with self._models.sparse_inputs(self._args.density) as inputs:
            yield from self._h3_rows(self._args.weights[-1:], **inputs)

    def wan(self) -> Rows:
        for weights in self._args.weights:
            yield {"weights": weights, **self.compare(self.model("wan", weights), SIZES["wan"], 3)}

    def ltx(self) -> Rows:
        for weights in self._args.weights:
            for guides in (0, 2):
                found = self.compare(self.model("ltx", weights), SIZES["ltx"], 4, guides=guides)
                share = round(100 * found["on_peak_mb"] / max(1, found["off_peak_mb"]))
                targets = {"peak_percent": share, "peak_target": 60, "slower_target": 8}
                yield {"weights": weights, "guides": guides, **found, **targets}

    def estimates(self) -> Rows:
        import comfy.quant_ops
        import torch

        registry = comfy.quant_ops.ck.registry
        with self._models.sparse_inputs(self._args.density) as inputs:
            for family, size in SIZES.items():
                row = {"model": family, "weights": (weights := self._args.weights[-1])}
                model = self.model(family, weights)
                for path in PART_LAYERS[family]:
                    with model.model.diffusion_model.get_submodule(path).register_forward_hook(lambda *_: None):
                        yield row | against_estimate(*self.streamed(model, size, 2, **inputs))
                registry.disable("cuda")
                yield row | {"path": "no kernels of comfy-kitchen", **self.compare(model, size, 2, **inputs)}
                registry.enable("cuda")
                in_float32 = self.model(family, weights, compute_dtype=torch.float32)
                yield row | {"path": "float32", **self.compare(in_float32, size, 2, **inputs)}

    def accuracy(self) -> Rows:
        import torch

        def latent(model: Any, mode: str) -> Any:
            return self.run(model, (864, 480, 56), 2, attention="pytorch attention", low_memory=mode).latent

        for weights in self._args.weights:
            exact = latent(self.model("h3", weights, compute_dtype=torch.float32), "off")
            model = self.model("h3", weights)
            yield {"weights": weights} | {f"{m}_percent": distance(latent(model, m), exact) for m in ("off", "on")}

    def clips(self) -> Rows:
        import comfy.ops
        import torch
        from comfy.ldm.lightricks.av_model import LTXAVModel
        from comfy.ldm.minimax.model import MiniMaxH3Model
        from comfy.ldm.wan.model import WanModel

        streaming, models = self._streaming, self._models
        empty = {"num_layers": 1, "device": "meta", "operations": comfy.ops.manual_cast}
        h3 = streaming.h3.FAMILY, MiniMaxH3Model(**models.H3, **empty), 24, 5002, 16
        ltx = streaming.ltx.FAMILY, LTXAVModel(**models.LTX, **empty), 128, 2001, 32
        wan = streaming.wan.FAMILY, WanModel(**models.WAN, **empty), 16, 601, 8
        cases = [(h3, size, 2) for size in ((864, 480), (1280, 736), (1344, 768), (1920, 1088))]
        cases += [(h3, (864, 480), 4), (h3, (1280, 736), 4), (ltx, (1280, 704), 2), (ltx, (1920, 1088), 2)]
        cases += [(wan, (832, 480), 2), (wan, (1280, 720), 2)]
        for (family, network, channels, frames, pixels), (width, height), itemsize in cases:
            text = [{"cross_attn": torch.empty(1, models.TEXT_ROWS, 0)}]
            setting = streaming.family.Setting(network, text, itemsize, compiled=family.compiled)
            latent = streaming.family.Latent(1, channels, frames, height // pixels, width // pixels)
            render = streaming.budget.Render(family, setting, latent)
            clips = [longest(render, render.room(card << 30)) for card in CARDS_GIB]
            yield {
                "model": family.name,
                "size": f"{width}x{height}" + ", float32" * (itemsize == 4),
                "frames": " | ".join(f"{streamed.frames:,} ({whole.frames:,})" for streamed, whole in clips),
                "decoded_gb": [round(streamed.decoded_bytes / 1e9) for streamed, _ in clips],
            }


def against_estimate(run: Any, plan: Any) -> dict[str, Any]:
    sizes = {"on_peak_mb": run.peak, "on_estimate_mb": plan.render.need(plan.whole)}
    return {name: round(size / 1e6) for name, size in sizes.items()} | {"left_whole": list(plan.whole)}


def longest(render: Any, room: int) -> tuple[Any, Any]:
    return render.longest(lambda clip: clip.need() <= room), render.longest(lambda clip: clip.whole_need <= room)


def distance(latent: Any, reference: Any) -> float:
    return round(100 * float((latent - reference).norm() / reference.norm()), 3)


def start_host(on_cpu: bool, dynamic: bool) -> None:
    """As ComfyUI's main.py does, which for dynamic VRAM must be before torch is imported."""
    sys.path.insert(0, os.environ["COMFYUI_PATH"])
    import comfy_aimdo.control
    from comfy.cli_args import args as flags

    flags.cpu, flags.gpu_only, flags.cuda_malloc = on_cpu, not (on_cpu or dynamic), dynamic
    if dynamic:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        comfy_aimdo.control.init(nvml_pressure=True)
        import comfy.memory_management
        import comfy.model_patcher

        if not comfy_aimdo.control.init_devices([(0, 0)]):
            sys.exit("Dynamic VRAM does not start here. Try --static.")
        comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
        comfy.memory_management.aimdo_enabled = True


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=["h3", "sparse", "wan", "ltx", "estimates", "accuracy", "clips"])
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--rows", type=int, nargs="+", choices=H3_SIZES, default=list(H3_SIZES))
    parser.add_argument("--weights", nargs="+", default=["bf16", "int8"], help="bf16, int8, fp8, nvfp4, mxfp8 or w4a4")
    parser.add_argument("--density", type=float, default=0.1, help="of sparse attention")
    parser.add_argument("--static", action="store_true", help="without dynamic VRAM and the model compiler")
    parser.add_argument("--tiny", action="store_true", help="small models on the CPU, to try the script out")
    if "COMFYUI_PATH" not in os.environ:
        parser.error("set COMFYUI_PATH to a ComfyUI checkout, 0.33 or later")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    on_cpu = args.tiny or args.sections == ["clips"]
    start_host(on_cpu, dynamic=not (on_cpu or args.static))
    import torch

    bench = Bench(args)
    print(json.dumps({"device": "cpu" if on_cpu else torch.cuda.get_device_name(), "torch": torch.__version__}))
    with torch.inference_mode():
        for section in args.sections:
            for row in getattr(bench, section)():
                print(json.dumps({"section": section, **row}), flush=True)
    os._exit(0)  # Dynamic VRAM can crash while Python takes its models apart.


if __name__ == "__main__":
    main()
