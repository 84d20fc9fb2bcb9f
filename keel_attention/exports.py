# ruff: noqa: F401
"""The names that the package exports."""

from .api import attend, attention
from .backends.int8.packed import PackedKV, pack
from .call.audit import audit
from .call.cancelling import cancellable
from .call.sparsity import BlockMask, Sparse
from .integrations.kitchen import (
    PrequantizedInt8Attention,
    int8_attention,
    int8_attention_from_prequantized,
    int8_attention_is_available,
    prequantize_int8_attention,
)
from .integrations.sdpa_mode import replace_sdpa
