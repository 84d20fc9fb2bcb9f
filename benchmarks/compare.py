"""The times of Compare Attention against separate renders', on ComfyUI's own H3 at full width with random weights.

    COMFYUI_PATH=/path/to/ComfyUI python benchmarks/compare.py

Each row is a setting: the node's seconds for a step and for the whole sampling, each as a ratio to a render with that
setting. `same_bits` is whether a render with the node gave the latent of one without it, also when an extra evaluation
ran out of memory. It fails if any bits differ, or if a ratio is more than 10% from 1.
"""

import argparse
import json
import math
import os
import statistics
import time
from itertools import pairwise
from typing import Any
from unittest import mock

from streaming import TINY_SIZE, start_host

STEPS, TOLERANCES = 6, (0.05, 0.1)
WITHIN = 0.1


class Bench:
    def __init__(self, args: argparse.Namespace) -> None:
        import streaming_models as models
        from h3_step import import_plugin

        self._models, self._plugin, self._size = models, import_plugin(), TINY_SIZE if args.tiny else args.size
        self._within = math.inf if args.tiny else WITHIN  # A CPU's times say nothing.
        self._model = models.with_lora(
            models.random_h3(models.TINY_H3 if args.tiny else models.H3, args.blocks, "int8"), 64
        )

    def _node(self, name: str, *arguments: Any, **inputs: Any) -> Any:
        return self._plugin.NODE_CLASS_MAPPINGS[name]().patch(*arguments, **inputs)[0]

    def model(self, low_memory: str, **inputs: Any) -> Any:
        return self._node("KeelModelAttentionBackend", self._model, "keel int8", low_memory=low_memory, **inputs)

    def render(self, model: Any) -> tuple[Any, list[float]]:
        """The latent, and the seconds of each whole step but the first."""
        import comfy.model_prefetch
        import torch
        from comfy.patcher_extension import WrappersMP

        ends = []

        def timed(executor: Any, *arguments: Any, **options: Any) -> Any:
            out = executor(*arguments, **options)
            getattr(torch, out.device.type).synchronize()
            ends.append(time.perf_counter())
            return out

        model = model.clone()
        model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "benchmark", timed)
        latent = self._models.sample(model, *self._size, STEPS)
        comfy.model_prefetch.cleanup_prefetch_queues()  # As ComfyUI does after each node.
        return latent, [end - start for start, end in pairwise(ends)]

    def compared(self, model: Any, steps: int) -> tuple[Any, list[Any]]:
        """The latent, and the node's rows."""
        kind = self._plugin.nodes.compare.comparison.Run
        with mock.patch.object(kind, "end", autospec=True, side_effect=kind.end) as end:
            latent, _ = self.render(self._node("KeelAttentionCompare", model, " ".join(map(str, TOLERANCES)), steps))
        return latent, end.call_args.args[0].rows()

    def times(self, low_memory: str) -> bool:
        """The comparison runs first, so that it meets the warm-up of every setting but dense INT8."""
        self.render(self.model(low_memory))  # ComfyUI's first render with a LoRA has other bits than its later ones.
        latent, rows = self.compared(self.model(low_memory), steps=3)
        passed = len(rows) == 2 + len(TOLERANCES)
        settings = [{"exact_first_steps": 1.0}, {}, *({"sparse_tolerance": each} for each in TOLERANCES)]
        for row, inputs in zip(rows, settings, strict=False):
            own_latent, seconds = self.render(self.model(low_memory, **inputs))
            # Steps 1 and 2 are dense. The second stands for the first, and the third warms the sparse path up.
            step = statistics.median(seconds[2:])
            ratios = {
                "step_ratio": row.step_seconds / step,
                "sampling_ratio": row.sampling_seconds / (2 * seconds[0] + 4 * step),
            }
            found = {"low_memory": low_memory, "setting": row.setting, "step_ms": round(1000 * row.step_seconds, 1)}
            found |= {name: round(ratio, 3) for name, ratio in ratios.items()} | {"density": row.density}
            found |= {"render_ms": [round(1000 * each) for each in seconds]}
            found |= {} if inputs else {"same_bits": own_latent.equal(latent)}
            passed &= found.get("same_bits", True) and all(abs(ratio - 1) <= self._within for ratio in ratios.values())
            print(json.dumps(found), flush=True)
        return passed

    def out_of_memory(self) -> bool:
        """Exact attention asks for more than any card has."""
        import torch

        kind = self._plugin.nodes.attention.policy.Policy

        def decide(policy: Any, call: Any, real: Any = kind.decide) -> Any:
            if policy.choice.backend == "pytorch":
                torch.empty(1 << 50, device=call.device)
            return real(policy, call)

        expected, _ = self.render(self.model("off"))
        with mock.patch.object(kind, "decide", decide):
            latent, rows = self.compared(self.model("off"), steps=1)
        tried = [row.setting for row in rows]
        print(json.dumps({"out_of_memory": "Exact", "tried": tried, "same_bits": torch.equal(latent, expected)}))
        return torch.equal(latent, expected) and len(tried) == 1 + len(TOLERANCES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--size", type=int, nargs=3, default=(864, 480, 243), help="width, height and frames")
    parser.add_argument("--density", type=float, default=0.3, help="of sparse attention")
    parser.add_argument("--static", action="store_true", help="without dynamic VRAM and the model compiler")
    parser.add_argument("--tiny", action="store_true", help="a small model on the CPU, to try the script out")
    if "COMFYUI_PATH" not in os.environ:
        parser.error("set COMFYUI_PATH to a ComfyUI checkout, 0.33 or later")
    args = parser.parse_args()
    start_host(args.tiny, dynamic=not (args.tiny or args.static))
    import streaming_models
    import torch

    bench = Bench(args)
    print(json.dumps({"device": "cpu" if args.tiny else torch.cuda.get_device_name(), "torch": torch.__version__}))
    with torch.inference_mode(), streaming_models.sparse_inputs(args.density):
        passed = all([bench.times("off"), bench.times("on"), bench.out_of_memory()])
    print(json.dumps({"passed": passed}), flush=True)
    os._exit(int(not passed))  # Dynamic VRAM can crash while Python takes its models apart.


if __name__ == "__main__":
    main()
