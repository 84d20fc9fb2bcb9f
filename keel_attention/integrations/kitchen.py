"""A drop-in for comfy-kitchen's INT8 attention: the same names, arguments and error types."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import native
from ..api import attend
from ..backends.int8.packed import PackedKV, pack
from ..backends.int8.plan import Plan
from ..call import arguments, forms
from ..call.layouts import describe
from ..call.options import Options
from ..call.route import Obstacles, make_route
from ..errors import Unsupported, may_retry


@dataclass(frozen=True, slots=True)
class PrequantizedInt8Attention:
    """A call whose inputs the caller is free to drop."""

    rows: Tensor  # A copy of q, or the output if the call could not be packed.
    packed: PackedKV | None


def int8_attention_is_available(device: torch.device | int | None = None) -> bool:
    """Whether Keel has INT8 kernels for the device, by default the current one. Launches nothing."""
    if not torch.cuda.is_available() or torch.version.hip is not None:
        return False
    chosen = torch.device("cuda" if device is None else device)
    if chosen.type != "cuda":
        return False
    try:
        native.operator()
        native.card(torch.cuda.current_device() if chosen.index is None else chosen.index)
    except Unsupported:
        return False
    return True


def int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, attn_mask: Tensor | None = None
) -> Tensor:
    """`attention` on the INT8 kernels. A refused kernel, or a lack of scratch, gives PyTorch's result."""
    _check(q, k, v, attn_mask)
    if torch.is_autocast_enabled(q.device.type):  # comfy-kitchen ignores it.
        with torch.autocast(q.device.type, enabled=False):
            return int8_attention(q, k, v, scale=scale, attn_mask=attn_mask)
    if arguments.needs_gradients(q, k, v, attn_mask):
        return _new_output(q).copy_(attend(q, k, v, scale=scale, attn_mask=attn_mask, backend="int8"))
    return attend(q, k, v, scale=scale, attn_mask=attn_mask, backend="int8", out=_new_output(q))


def prequantize_int8_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, attn_mask: Tensor | None = None
) -> PrequantizedInt8Attention:
    """The first half of `int8_attention`. The result holds none of the inputs."""
    _check(q, k, v, attn_mask)
    try:
        with torch.autocast(q.device.type, enabled=False):
            return _packed(q, k, v, scale, attn_mask)
    except RuntimeError as error:
        if not (isinstance(error, Unsupported) or may_retry(error)):
            raise
    return PrequantizedInt8Attention(int8_attention(q, k, v, scale=scale, attn_mask=attn_mask), None)


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> Tensor:
    """The second half: a new tensor, bit for bit what `int8_attention` gives."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise TypeError(f"quantized must come from prequantize_int8_attention, not be a {type(quantized).__name__}")
    out = _new_output(quantized.rows)
    if quantized.packed is None:
        return out.copy_(quantized.rows)
    with torch.autocast(out.device.type, enabled=False):
        quantized.packed.attend(quantized.rows, out=out)
    return out


def _packed(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> PrequantizedInt8Attention:
    """Raises Unsupported unless it would give the whole call's bits."""
    if not torch.compiler.is_compiling() and forms.is_standard(q, k, v, mask):
        call = describe(q, k, v, arguments.checked(q, k, v, mask), Options(backend="int8"), None)
        plan = make_route(call, Obstacles()).plan
        if call.mask_shape()[2] <= 1 and isinstance(plan, Plan) and plan.splits == 1:
            packed = pack(q, k, v, attn_mask=mask, scale=scale)
            return PrequantizedInt8Attention(q.clone(), packed)
    raise Unsupported("packed K and V take only key masks, and are never split as they are for few queries")


def _new_output(like: Tensor) -> Tensor:
    """With comfy-kitchen's strides: [batch, heads, rows, dim], with 16-bit rows padded to 64, 128 or 256."""
    dim = like.shape[3]
    padded = dim if like.dtype == torch.float32 else 64 if dim <= 64 else 128 if dim <= 128 else 256
    out = like.new_empty(*like.shape[:3], padded)
    return out if padded == dim else out[..., :dim]


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """What comfy-kitchen refuses and `attention` would take, in comfy-kitchen's order."""
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError("q, k and v must be [batch, heads, rows, dim]")
    if q.dtype not in arguments.KERNEL_DTYPES or not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must all be bfloat16, float16 or float32, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not q.is_cuda or not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one CUDA device, not on {q.device}, {k.device} and {v.device}")
    if not torch.compiler.is_compiling():
        native.operator()
        native.card(q.get_device())
    if q.shape[0] != k.shape[0] or k.shape[1] > q.shape[1]:
        raise ValueError(
            f"k must have q's batch and at most its heads, but q is {list(q.shape)} and k is {list(k.shape)}"
        )
    if v.shape != k.shape or q.numel() == 0 or k.numel() == 0 or q.shape[3] > 256:
        raise ValueError(
            "v must have k's shape, none may be empty, and the head size must be at most 256, "
            f"but q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}"
        )
    if mask is not None and mask.dtype == torch.float64:
        raise TypeError("attn_mask must be bool, bfloat16, float16 or float32, not float64")
