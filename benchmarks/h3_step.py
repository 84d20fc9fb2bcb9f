"""Denoising steps of ComfyUI's own MiniMax H3 model through Keel's node, once for each attention choice.

    COMFYUI_PATH=/path/to/ComfyUI python benchmarks/h3_step.py

The model has H3's width (56 heads of 128), a few of its 50 blocks, and random weights. Each choice reports the median
step, the peak memory, the relative L2 distance of the sampled video latent from `pytorch attention`'s, and the launches
of Keel's kernels that the profiler saw in one step. The row `no attention` replaces attention with zeros: it shows what
the rest of a step costs, and how much the output depends on attention.

`--sparse-tolerance` adds rows of `keel int8` with every step sparse. Random weights make attention that hardly
compresses, so they show that the path runs and what it costs at worst, not what it saves on a trained model.

Each row has the node's `status`, with its estimates. The last row gives what that status costs: whole sampling runs
through the node, against runs in turn on the same kernels with nothing watched, as the median of their ratios.
"""

import argparse
import importlib.util
import json
import logging
import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

CONTROL = "pytorch attention"
CHOICES = (CONTROL, "comfy kitchen attention", "keel int8", "keel precise", "keel auto", "no attention")
INT8 = "keel int8"
TEXT_ROWS = 256
STATUS_PAIRS = 9
TINY = {
    "hidden_size": 128,
    "num_attention_heads": 2,
    "ffn_hidden_size": 256,
    "text_dim": 64,
    "timestep_input_dim": 32,
    "time_embed_hidden_size": 64,
    "time_embed_dim": 32,
}


def load_plugin(comfyui: Path, cpu: bool) -> Any:
    """Set ComfyUI up without its server, and import the plugin as ComfyUI does."""
    sys.path.insert(0, str(comfyui))
    from comfy.cli_args import args as host_arguments

    host_arguments.cpu, host_arguments.gpu_only = cpu, not cpu
    return import_plugin()


def import_plugin() -> Any:
    spec = importlib.util.spec_from_file_location("keel_plugin", Path(__file__).resolve().parents[1] / "__init__.py")
    assert spec is not None and spec.loader is not None
    plugin = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(plugin)
    return plugin


def random_h3(blocks: int, sizes: dict[str, int]) -> Any:
    """An H3 model patcher. Scores get a deviation of 3, so that attention is peaked rather than an average."""
    import comfy.model_management
    import comfy.model_patcher
    import comfy.supported_models

    device = comfy.model_management.get_torch_device()
    config = comfy.supported_models.MiniMaxH3({"num_layers": blocks, "token_refiner_num_layers": 1, **sizes})
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model({}, device=device).requires_grad_(False)
    generator = torch.Generator(device).manual_seed(0)
    for name, weight in model.diffusion_model.state_dict().items():
        if name == "rope.inv_freq":
            weight.copy_(10000 ** -(torch.arange(len(weight)) / len(weight)))
        elif name.endswith(("q_norm.weight", "k_norm.weight")):
            weight.fill_(3**0.5)
        elif weight.ndim == 1 and name.endswith("weight"):
            weight.fill_(1)
        else:
            weight.normal_(std=weight.shape[-1] ** -0.5, generator=generator)
    return comfy.model_patcher.ModelPatcher(model, load_device=device, offload_device=device)


def random_conditioning(model: Any, rows: int) -> list[list[Any]]:
    width = model.model.diffusion_model.condition_proj.in_features
    return [[torch.randn(1, rows, width, generator=torch.Generator().manual_seed(1)), {}]]


def no_attention(q: torch.Tensor, *_arguments: Any, **_options: Any) -> torch.Tensor:
    return q.new_zeros(q.shape[0], q.shape[2], q.shape[1] * q.shape[3])


class Sampler:
    """Samples one video from fixed noise and text, with Euler steps on the `simple` schedule."""

    def __init__(self, model: Any, width: int, height: int, frames: int) -> None:
        import comfy.nested_tensor
        import comfy.sample

        groups = (frames - 5) // 17
        video = torch.zeros(1, 24, 5 * groups + 2, height // 16, width // 16)
        audio = torch.zeros(1, 32, 2, round((17 * groups + 5) * 40 / 24))
        self.rows = TEXT_ROWS + 2 * audio.shape[-1] + video[0, 0].numel() // 4
        self._latent = comfy.nested_tensor.NestedTensor((video, audio))
        self._noise = comfy.sample.prepare_noise(self._latent, seed=2)
        self._text = random_conditioning(model, TEXT_ROWS)

    def run(self, model: Any, steps: int) -> tuple[torch.Tensor, list[float]]:
        """The video latent, and the seconds of every step but the first, which also sets the sampler up."""
        import comfy.sample

        ends = []

        def step_ended(_step: int, denoised: Any, *_rest: Any) -> None:
            getattr(torch, denoised.device.type).synchronize()
            ends.append(time.perf_counter())

        arguments = (steps, 1.0, "euler", "simple", self._text, self._text, self._latent)
        latent = comfy.sample.sample(model, self._noise, *arguments, callback=step_ended, disable_pbar=True, seed=2)
        return latent.unbind()[0].float(), [end - start for start, end in pairwise(ends)]


def keel_launches(sampler: Sampler, model: Any) -> dict[str, int]:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        sampler.run(model, steps=1)
    return dict(Counter(event.name for event in profile.events() if event.name.startswith("keel_")))


@contextmanager
def as_a_prompt() -> Iterator[list[str]]:
    """Records the enclosed work as ComfyUI's server would. Gives Keel's log lines, of which the last is the status."""
    from keel_attention import safety

    lines: list[str] = []

    def keep(record: logging.LogRecord) -> bool:
        lines.append(record.getMessage())
        return record.levelno > logging.INFO

    log = logging.getLogger("keel")
    log.setLevel(logging.INFO)
    log.addFilter(keep)
    try:
        with safety.recording("benchmark"):
            yield lines
    finally:
        log.removeFilter(keep)


def status_cost(sampler: Sampler, watched: Any, unwatched: Any, steps: int) -> dict[str, Any]:
    def seconds(model: Any) -> float:
        with as_a_prompt():
            start = time.perf_counter()
            sampler.run(model, steps)
            return time.perf_counter() - start

    costs = []
    for pair in range(1 + STATUS_PAIRS):
        times = {model: seconds(model) for model in (watched, unwatched)[:: 1 if pair % 2 else -1]}
        costs.append(round(100 * (times[watched] / times[unwatched] - 1), 2))
    return {"status_cost_percent": statistics.median(costs[1:]), "pairs": costs[1:]}


def measure(sampler: Sampler, model: Any, steps: int) -> tuple[torch.Tensor, dict[str, Any]]:
    on_gpu = model.load_device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    with as_a_prompt() as log:
        latent, seconds = sampler.run(model, steps)
    row: dict[str, Any] = {"step_ms": round(1000 * statistics.median(seconds), 1), "status": " ".join(log[-1].split())}
    if on_gpu:
        row |= {"peak_mb": round(torch.cuda.max_memory_allocated() / 1e6), "launches": keel_launches(sampler, model)}
    return latent, row


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4, help="at least 2")
    parser.add_argument("--size", type=int, nargs=3, default=(864, 480, 243), metavar=("WIDTH", "HEIGHT", "FRAMES"))
    parser.add_argument("--attention", nargs="+", default=CHOICES[1:], help=f"choices to compare with '{CONTROL}'")
    parser.add_argument("--sparse-tolerance", type=float, nargs="+", default=(), help="a sparse row for each")
    parser.add_argument("--tiny", action="store_true", help="a 2-head model on the CPU, to try the script out")
    args = parser.parse_args()
    if "COMFYUI_PATH" not in os.environ:
        parser.error("set COMFYUI_PATH to a ComfyUI checkout, 0.33 or later")
    if args.steps < 2:
        parser.error("--steps must be at least 2, since the first is not timed")
    return args


@torch.inference_mode()
def main() -> None:
    args = parse_arguments()
    plugin = load_plugin(Path(os.environ["COMFYUI_PATH"]), cpu=args.tiny)
    from comfy.ldm.modules.attention import register_attention_function

    register_attention_function("no", no_attention)
    node = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()
    model = random_h3(args.blocks, TINY if args.tiny else {})
    sampler = Sampler(model, *args.size)
    device = "cpu" if args.tiny else torch.cuda.get_device_name()
    print(json.dumps({"device": device, "torch": torch.__version__, "rows": sampler.rows, **vars(args)}))
    control = None
    settings: list[dict[str, Any]] = [{"attention": choice} for choice in (CONTROL, *args.attention)]
    settings += [
        {"attention": INT8, "sparse_tolerance": each, "dense_first_steps": 0} for each in args.sparse_tolerance
    ]
    for inputs in settings:
        if not plugin.nodes.attention.choices.choose(inputs["attention"]).available:
            print(json.dumps({**inputs, "available": False}))
            continue
        latent, row = measure(sampler, node.patch(model, low_memory="off", **inputs)[0], args.steps)
        control = latent if control is None else control
        difference = float((latent - control).norm() / control.norm())
        print(json.dumps({**inputs, "difference_percent": round(100 * difference, 3), **row}), flush=True)
        if inputs["attention"] == INT8 and row.get("launches") == {}:
            sys.exit("'keel int8' launched none of Keel's kernels. The log above says why it fell back.")
        if "sparse_tolerance" in inputs and "mean density" not in row["status"]:
            sys.exit("No call ran sparse. The status above says why.")
    unwatched, attention = model.clone(), plugin.nodes.attention
    policy = attention.policy.Policy(attention.choices.choose(INT8))
    unwatched.set_model_optimized_attention(attention.override.Override(policy))
    watched = node.patch(model, INT8, low_memory="off")[0]
    print(json.dumps({"attention": INT8, **status_cost(sampler, watched, unwatched, args.steps)}))


if __name__ == "__main__":
    main()
