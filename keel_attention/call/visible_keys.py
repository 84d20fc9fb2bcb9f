"""Counts the keys that a mask leaves visible, for the floor below which `auto` does not use INT8."""

import torch
from torch import Tensor

from .layouts import Call

_SAMPLED_ROWS = 32
_NEGLIGIBLE = 20  # A key whose bias is this far below its row's largest counts as hidden.


def too_few(call: Call, mask: Tensor, fewest: int) -> bool:
    """For the median row of any head and batch entry. It waits for the GPU, so a graph capture is not checked."""
    if mask.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    queries, keys = call.shape.queries, call.shape.keys
    keys = min(keys, queries) if call.options.causal else keys
    rows = mask[:, :, :: -(-mask.shape[2] // _SAMPLED_ROWS), :keys].expand(-1, -1, -1, keys)
    if rows.dtype != torch.bool:
        largest = rows.amax(3, keepdim=True)
        rows = rows - largest
        rows = rows > -_NEGLIGIBLE
    counts = rows.sum(3).cpu()
    return bool(counts.where(counts > 0, keys).median(2).values.min() < fewest)  # A row that sees nothing is exact.
