"""A trained video model on a real clip: captures its attention, or runs it with all of that sparse.

    python benchmarks/trained_video.py capture CLIP.mp4 FOLDER
    python benchmarks/trained_video.py run CLIP.mp4 --side 256 --frames 48

The model is V-JEPA 2 (facebook/vjepa2-vitl-fpc64-256, Meta AI, MIT), an encoder with 24 layers of 16 heads of 64. A
token is 16 x 16 pixels of two frames. It computes in float32, and attention takes bfloat16. On the CPU, Keel runs its
C++ reference. Needs `transformers` and `av`, and for Spark comfy-kitchen and `--device cuda`.
"""

import argparse
import functools
import importlib.util
import itertools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
from keel_attention import Sparse, attend, audit
from keel_attention.bench.inputs import relative_error

MODEL = "facebook/vjepa2-vitl-fpc64-256"
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


def read_clip(path: Path, side: int, frames: int) -> Tensor:
    """Every other frame, as [1, frames, 3, side, side] with ImageNet's normalisation."""
    import av

    with av.open(str(path)) as clip:
        chosen = itertools.islice(clip.decode(video=0), 0, 2 * frames, 2)
        pixels = [torch.from_numpy(frame.to_ndarray(format="rgb24", width=side, height=side)) for frame in chosen]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    return ((torch.stack(pixels) / 255 - mean) / deviation).movedim(3, 1)[None]


def encode(video: Tensor, attend: Attention) -> Tensor:
    import transformers

    def forward(_module: torch.nn.Module, *inputs: Tensor, **_options: Any) -> tuple[Tensor, None]:
        return attend(*(x.bfloat16() for x in inputs[:3])).float().transpose(1, 2), None

    transformers.AttentionInterface.register("measured", forward)
    model = transformers.VJEPA2Model.from_pretrained(MODEL, crop_size=video.shape[-1], attn_implementation="measured")
    hidden: Tensor = model.encoder.to(video.device)(video).last_hidden_state
    return hidden


def exact(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())


def capture(video: Tensor, folder: Path) -> None:
    """Keeps two heads of each layer, other ones each time, as [heads, rows, 64]."""
    folder.mkdir(parents=True, exist_ok=True)
    layers = itertools.count()

    def keep(*qkv: Tensor) -> Tensor:
        layer = next(layers)
        heads = [5 * layer % 16, (5 * layer + 7) % 16]
        torch.save(
            {name: x[0, heads].cpu() for name, x in zip("qkv", qkv, strict=True)}, folder / f"layer-{layer:02}.pt"
        )
        return exact(*qkv)

    encode(video, keep)


def spark(*qkv: Tensor) -> Tensor:
    """As ComfyUI's sparse node sets it."""
    kitchen = importlib.import_module("comfy_kitchen")
    out: Tensor = kitchen.sol_attn(*(x.transpose(1, 2) for x in qkv), topk_ratio=0.2, key_order_from=0)
    return out.transpose(1, 2)


def run(video: Tensor, tolerances: list[float]) -> None:
    expected = encode(video, exact)
    print(f"{expected.shape[1]:,} tokens. The last hidden state's distance from that with exact attention:", flush=True)
    int8 = functools.partial(attend, backend="int8")
    settings: dict[str, Attention] = {"PyTorch, bf16": torch.nn.functional.scaled_dot_product_attention}
    settings["dense INT8"] = int8
    settings |= {f"tolerance {each}": functools.partial(int8, sparse=Sparse(tolerance=each)) for each in tolerances}
    if video.is_cuda and importlib.util.find_spec("comfy_kitchen"):
        settings["Spark, keep 0.2"] = spark
    for name, setting in settings.items():
        with audit() as calls:
            hidden = encode(video, setting)
        if reasons := {call.reason for call in calls if call.reason}:
            raise SystemExit(f"Attention ran dense, because {' and '.join(reasons)}")
        figures = [f"mean cosine {float(torch.cosine_similarity(hidden, expected, dim=2).mean()):.4f}"]
        if calls:
            figures.append(f"mean density {statistics.mean(call.density for call in calls):.3f}")
            figures.append(f"mean estimate {statistics.mean(call.error for call in calls):.2%}")
        print(f"{name:<16}{relative_error(hidden, expected):7.2%}", *figures, sep="   ", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("capture", "run"))
    parser.add_argument("clip", type=Path)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("capture"))
    parser.add_argument("--side", type=int, default=384)
    parser.add_argument("--frames", type=int, default=64)
    parser.add_argument("--tolerances", type=float, nargs="+", default=[0.03, 0.05, 0.1])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with torch.inference_mode():
        clip = read_clip(args.clip, args.side, args.frames).to(args.device)
        capture(clip, args.folder) if args.job == "capture" else run(clip, args.tolerances)
