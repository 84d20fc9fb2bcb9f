"""Error of Keel's INT8 arithmetic on a trained model's activations.

Runs facebook/dinov2-small (Meta AI, Apache-2.0) on NASA's public-domain photograph of Eileen Collins, which comes with
scikit-image, with every attention call going through Keel in bfloat16. On the CPU that is the C++ reference.

    python benchmarks/trained_model.py --save capture.xz
    python benchmarks/trained_model.py --replay capture.xz --device cuda

A layer's error is the relative L2 distance from float64 attention on the same inputs. The output's is the distance
from the same model with exact attention. Needs `transformers` and `scikit-image`, except to replay.
"""

import argparse
import json
import lzma
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.append(str(Path(__file__).resolve().parents[1]))
import keel_attention
from keel_attention.bench.inputs import reference, relative_error, worst_row_error

MODEL = "facebook/dinov2-small"
SIDE = 448  # 32 x 32 patches and the class token make 1,025 tokens.

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return reference(q, k, v)[0]


def run_model(attention: Attention, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The model's last hidden state, and every layer's q, k and v as [layer, 3, batch, heads, rows, dim]."""
    import skimage.data
    import transformers

    layers = []

    def attend(_module: torch.nn.Module, *inputs: torch.Tensor, **_options: Any) -> tuple[torch.Tensor, None]:
        q, k, v = (tensor.bfloat16() for tensor in inputs[:3])
        layers.append(torch.stack((q, k, v)))
        return attention(q, k, v).float().transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("measured", attend)
    model = transformers.AutoModel.from_pretrained(MODEL, attn_implementation="measured").to(device)
    processor = transformers.AutoImageProcessor.from_pretrained(MODEL)
    photograph = processor(
        skimage.data.astronaut(), size={"shortest_edge": SIDE}, do_center_crop=False, return_tensors="pt"
    )
    return model(**photograph.to(device)).last_hidden_state[0], torch.stack(layers)


def save_capture(layers: torch.Tensor, path: Path) -> None:
    """Store the high and the low bytes apart, channel by channel, which compresses best."""
    planes = layers.mT.contiguous().cpu().unsqueeze(-1).view(torch.uint8).movedim(-1, 0).contiguous()
    with lzma.open(path, "wb") as file:
        np.save(file, planes.numpy())


def load_capture(path: Path) -> torch.Tensor:
    with lzma.open(path) as file:
        planes = torch.from_numpy(np.load(file))
    return planes.movedim(0, -1).contiguous().view(torch.bfloat16).squeeze(-1).mT.contiguous()


def by_token(output: torch.Tensor) -> torch.Tensor:
    return output.transpose(1, 2).flatten(2)


def measure_layer(layer: torch.Tensor, keel: Attention) -> dict[str, float]:
    expected, result = exact(*layer), keel(*layer)
    return {
        "keel": 100 * relative_error(result, expected),
        "keel_worst_token": 100 * worst_row_error(by_token(result), by_token(expected)),
        "pytorch": 100 * relative_error(keel_attention.attention(*layer, backend="pytorch"), expected),
    }


def measure_output(hidden: torch.Tensor, expected: torch.Tensor) -> dict[str, float]:
    return {
        "all_tokens": 100 * relative_error(hidden, expected),
        "class_token": 100 * relative_error(hidden[0], expected[0]),
        "lowest_token_cosine": float(torch.cosine_similarity(hidden, expected, dim=-1).min()),
    }


def print_table(results: dict[str, Any]) -> None:
    print(f"{MODEL}, {results['tokens']} tokens, backend {results['backend']} on {results['device']}; errors in %")
    print("layer     keel  worst token  pytorch bf16")
    for index, layer in enumerate(results["layers"]):
        print(f"{index:5} {layer['keel']:8.3f} {layer['keel_worst_token']:12.3f} {layer['pytorch']:13.3f}")
    for name, output in results.get("output", {}).items():
        print(f"output with {name}:", ", ".join(f"{key} {value:.5f}" for key, value in output.items()))


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backend", choices=("int8", "precise"), default="int8")
    parser.add_argument("--kernel", choices=("portable", "hopper"), help="force one kernel")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--save", type=Path, metavar="FILE", help="also store every layer's q, k and v")
    source.add_argument("--replay", type=Path, metavar="FILE", help="measure stored activations, without the model")
    args = parser.parse_args()

    def keel(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        return keel_attention.attention(q, k, v, backend=args.backend, kernel=args.kernel)

    device_name = "the CPU reference" if args.device == "cpu" else torch.cuda.get_device_name(args.device)
    results: dict[str, Any] = {"version": 1, "backend": args.backend, "kernel": args.kernel, "device": device_name}
    if args.replay:
        layers = load_capture(args.replay).to(args.device)
    else:
        hidden, layers = run_model(keel, args.device)
        control, _ = run_model(torch.nn.functional.scaled_dot_product_attention, args.device)
        expected, _ = run_model(exact, args.device)
        results["output"] = {"keel": measure_output(hidden, expected), "pytorch": measure_output(control, expected)}
    if args.save:
        save_capture(layers, args.save)
    results |= {"tokens": layers.shape[-2], "layers": [measure_layer(layer, keel) for layer in layers]}
    if args.json:
        print(json.dumps(results))
    else:
        print_table(results)


if __name__ == "__main__":
    main()
