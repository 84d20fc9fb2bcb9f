"""Prints, as JSON, what attention does in this Python: `attention_report.py [folder that holds keel_attention]`."""

import hashlib
import json
import sys

import torch

sys.path[:0] = sys.argv[1:]
import keel_attention  # noqa: E402
from keel_attention.errors import Unsupported  # noqa: E402

# Integer arithmetic gives the same inputs on every platform and in every version of torch.
counter = torch.arange(3 * 2 * 333 * 128, dtype=torch.int64)
q, k, v = ((counter * counter % 65521 * 40503 % 1021 - 510) / 256).view(3, 1, 2, 333, 128)
exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double())
report = {"file": keel_attention.__file__, "torch": torch.__version__}
for backend in ("auto", "int8", "precise"):
    try:
        output = keel_attention.attention(q, k, v, backend=backend)
    except Unsupported as reason:
        report[backend] = {"refused": str(reason)}
    else:
        digest = hashlib.sha256(json.dumps(output.tolist()).encode()).hexdigest()
        report[backend] = {"error": ((output - exact).norm() / exact.norm()).item(), "digest": digest}
print("\n" + json.dumps(report))
