"""FastH3's trained attention, on random inputs and weights, with a ComfyUI whose H3 has the gate.

    COMFYUI_PATH=/path/to/ComfyUI python benchmarks/fasth3.py [race steps]

race   A block's whole attention against comfy-kitchen's `sol_attn`, as ComfyUI calls it for VSA. Keel's time includes
       gathering the rows into tiles and back, and `sol_attn`'s does not. Errors are from each one's own rule.
steps  A step of one full-width block, whole and streamed, with its peak, beside base H3's streamed peak.
"""

import argparse
import functools
import itertools
import json
import math
import os
from typing import Any

from streaming import H3_SIZES, Bench, Rows, distance, start_host

# The rows of text, of a keyframe and of audio, and the video's grid.
CLIPS = {"10 s at 480p": ((256, 405, 810), (72, 15, 27)), "15 s at 768p": ((256, 1008, 1206), (107, 24, 42))}
TINY_CLIPS = {"tiny": ((20, 35, 10), (6, 5, 7))}
FASTER_TARGET, PEAK_TARGET = 1.2, 1.1


def exact_head(operands: list[Any], tiles: Any, keep: float, as_core: bool) -> Any:
    """The first head of every 16th row. comfy-kitchen rounds the count to nearest, and adds each tile's neighbours."""
    import torch

    q, k, v, gate = (x[:, 0].float() for x in operands)
    live, first, of_row = tiles.live[..., None], tiles.prefix, tiles.tile_of_row
    mean_q, mean_k, mean_v = ((x[tiles.rows].view(-1, 64, 128) * live).sum(1) / live.sum(1) for x in (q, k, v))
    scores, share = mean_q @ mean_k.T / 128**0.5, keep * (len(live) - first)
    best = max(1, round(share) if as_core else math.ceil(share - 1e-6))
    kept = torch.ones_like(scores, dtype=torch.bool)
    kept[first:, first:] = scores[first:, first:].argsort(descending=True).argsort() < best
    if as_core:
        kept |= torch.ones_like(kept).triu(-1).tril(1)
    fine = (q[::16] @ k.T / 128**0.5).masked_fill_(~kept[of_row[::16]][:, of_row], -math.inf).softmax(1) @ v
    return fine + gate[::16] * (scores.softmax(1) @ mean_v)[of_row[::16]]


def backends(calls: list[Any]) -> list[str]:
    return sorted({call.kernel or call.backend for call in calls})


class FastBench(Bench):
    def race(self) -> Rows:
        import torch
        from keel_plugin.nodes.models.h3 import vsa

        device, heads = (torch.device("cpu"), 2) if self._args.tiny else (torch.device("cuda"), 56)
        for clip, (prefix, grid) in (TINY_CLIPS if self._args.tiny else CLIPS).items():
            ends = [0, *itertools.accumulate([*prefix, math.prod(grid)])]
            *runs, video = itertools.starmap(range, itertools.pairwise(ends))
            tiles = vsa.tiles_of(runs, video, grid, device)
            generator = torch.Generator(device).manual_seed(0)
            normal = functools.partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
            # A tile's rows share a part, so that the scores pick some tiles. One buffer holds all, as in the model.
            rows = normal(ends[-1], 4, heads, 128).add_(normal(len(tiles.live), 4, heads, 128)[tiles.tile_of_row])
            for keep in (0.1, 0.2):
                yield {"clip": clip, "keep": keep, **self._race(list(rows.unbind(1)), tiles, keep)}

    def _race(self, operands: list[Any], tiles: Any, keep: float) -> dict[str, Any]:
        import comfy_kitchen
        from keel_plugin.nodes.models.h3 import vsa

        import keel_attention
        from keel_attention.bench import timing

        last_call: list[Any] = []

        def attend(q: Any, k: Any, v: Any, live: Any, mask: Any) -> Any:
            last_call[:], kernel = (q, k, v, live, mask), "portable" if q.is_cuda else None
            return keel_attention.attend(q, k, v, attn_mask=live, sparse=mask, backend="int8", kernel=kernel)

        *qkv, gate = (tiles.gather(x)[None] for x in operands)
        options = {"sink_blocks": [0, tiles.prefix], "sink_q": [0, tiles.prefix], "block_len": tiles.live.sum(1).int()}
        sol = functools.partial(comfy_kitchen.sol_attn, *qkv, topk_ratio=keep, tail=False, coarse_gate=gate, **options)
        keel = functools.partial(vsa.attention, *operands[:3], operands[3].clone(), tiles, keep, attend)
        with keel_attention.audit() as calls:
            outputs = {"keel": keel()[::16, 0].float(), "sol": sol()[0, tiles.slot_of_row[::16], 0].float()}
        errors = {
            name: distance(out, exact_head(operands, tiles, keep, name == "sol")) for name, out in outputs.items()
        }
        times = [[timing.batch_times(call, gate.device, 1, 2)[0] for call in (keel, sol)] for _ in range(2)]
        keel_ms, sol_ms = map(min, zip(*times, strict=True))
        masked_ms = len(calls) * timing.batch_times(functools.partial(attend, *last_call), gate.device, 2, 1)[-1]
        return {
            "ran_on": backends(calls),
            "keel_ms": round(keel_ms, 2),
            "of_which_masked_calls_ms": round(masked_ms, 2),
            "sol_ms": round(sol_ms, 2),
            "faster": round(sol_ms / keel_ms, 2),
            "faster_target": FASTER_TARGET,
            "error_percent": errors,
        }

    def steps(self) -> Rows:
        import keel_attention

        models = self._models
        sizes = (models.TINY_H3 if self._args.tiny else models.H3) | {"gate_compress": True}
        model = models.with_lora(models.random_h3(sizes, self._args.blocks, "int8"), rank=64)
        for rows in self._args.rows:
            with keel_attention.audit() as calls:
                found = self.compare(model, H3_SIZES[rows], 3)
            base, _ = self.streamed(model, H3_SIZES[rows], 2, trained_sparse_keep=0)  # It then runs as base H3.
            yield {
                "rows": rows,
                "ran_on": backends(calls),
                **found,
                "of_base_peak": round(found["on_peak_mb"] * 1e6 / max(1, base.peak), 3),
                "of_base_peak_target": PEAK_TARGET,
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", default=["race", "steps"])
    parser.add_argument("--blocks", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", choices=H3_SIZES, default=list(H3_SIZES)[:2])
    parser.add_argument("--static", action="store_true", help="without dynamic VRAM and the model compiler")
    parser.add_argument("--tiny", action="store_true", help="small inputs on the CPU, to try the script out")
    args = parser.parse_args()
    if "COMFYUI_PATH" not in os.environ:
        parser.error("set COMFYUI_PATH to a ComfyUI checkout")
    start_host(args.tiny, dynamic=not (args.tiny or args.static))
    import torch

    bench = FastBench(args)
    print(json.dumps({"device": "cpu" if args.tiny else torch.cuda.get_device_name(), "torch": torch.__version__}))
    with torch.inference_mode():
        for section in args.sections:
            for row in getattr(bench, section)():
                print(json.dumps({"section": section, **row}), flush=True)
                if row["ran_on"] == ["pytorch"] and not args.tiny:
                    print("No INT8 kernel took these calls, so the rest of this section would take minutes.")
                    break
            torch.cuda.empty_cache()
    os._exit(0)  # Dynamic VRAM can crash while Python takes its models apart.


if __name__ == "__main__":
    main()
