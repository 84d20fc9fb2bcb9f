"""PyTorch's attention on the fastest of its kernels that is turned on and takes the call.

Left alone, PyTorch tries cuDNN last on all but data-centre cards, so a Windows build, which lacks flash attention, runs
the memory-efficient kernel at as little as a third of the speed. `sdpa_kernel` can change that order, but only for the
whole process: it races with other threads, turns on kernels that the user turned off, and costs more host time than a
short call. So PyTorch is asked whether cuDNN takes the call, and cuDNN's operator is called directly.
"""

import functools
import logging

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention, can_use_flash_attention
from torch.compiler import is_compiling
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from ...call.arguments import needs_gradients
from ...call.forms import with_heads
from ...errors import is_out_of_memory

_FEWEST_ELEMENTS = 1 << 17  # Of q. ComfyUI leaves smaller calls to PyTorch's own choice, since cuDNN is slow to start.
_HIDDEN = -65504.0  # What PyTorch gives cuDNN for a false entry of a mask.
_cudnn_failed: set[torch.device] = set()


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    """A mask is 4-D, has an entry for each key, and is boolean or of q's dtype."""
    grouped = q.shape[1] != k.shape[1]
    if is_compiling():
        return scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal, enable_gqa=grouped)
    if mask is not None and (mask.stride(3) != 1 or mask.data_ptr() % 16):  # The fused kernels would refuse, or fault.
        mask = mask.clone(memory_format=torch.contiguous_format)
    if (mask is not None or causal) and q.shape[2] % 32 == 1 and k.stride(1) == v.stride(1) == 0:
        # The memory-efficient kernel takes a lone last query of such heads as a step of decoding, and drops its mask.
        k = k.contiguous()
    failure = None
    if _prefers_cudnn(q, k, v, mask, causal):
        try:
            return _on_cudnn(q, k, v, mask, scale, causal)
        except RuntimeError as error:
            if is_out_of_memory(error) or _cudnn_beats_flash(q.device):  # There PyTorch uses it too.
                raise
            failure = str(error).partition("\n")[0]
    if grouped and _own_choice(q, k, v, mask, causal) == SDPBackend.MATH.value:
        # That path holds every score at once. The memory-efficient kernel of most versions takes only equal heads.
        k = with_heads(k, q.shape[1])
        return attend(q, k, with_heads(v, q.shape[1]), mask, scale, causal)
    out = scaled_dot_product_attention(q, k, v, mask, scale=scale, is_causal=causal, enable_gqa=grouped)
    if failure is not None:  # The call was sound, so cuDNN is not.
        _cudnn_failed.add(q.device)
        logging.getLogger("keel").warning(
            "Keel stops asking for cuDNN attention on %s, where it failed: %s", q.device, failure
        )
    return out


def runs_on_cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """For a call with no mask. This depends on PyTorch's settings of the moment, so it must be asked at each call."""
    return (
        _prefers_cudnn(q, k, v, None, causal) or _own_choice(q, k, v, None, causal) == SDPBackend.CUDNN_ATTENTION.value
    )


def has_fused_kernel(device: torch.device, dtype: torch.dtype, dim: int, value_dim: int, masked: bool) -> bool:
    """For compact tensors. Without one, PyTorch holds all the scores at once."""
    q = torch.empty(1, 1, 64, dim, dtype=dtype, device=device)
    v = q.new_empty(1, 1, 64, value_dim)
    return _own_choice(q, q, v, q.new_empty(1, 1, 64, 64) if masked else None, False) != SDPBackend.MATH.value


def _own_choice(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> int | None:
    if not (q.is_cuda or q.is_cpu):  # Not every device can be asked.
        return None
    try:
        return torch._fused_sdp_choice(q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1])
    except RuntimeError:  # No fused kernel takes the call, and the plain path is turned off.
        return SDPBackend.MATH.value


def _prefers_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    if not q.is_cuda or q.numel() < _FEWEST_ELEMENTS or q.device in _cudnn_failed:
        return False
    call = SDPAParams(q, k, v, mask, 0.0, causal, q.shape[1] != k.shape[1])
    return can_use_cudnn_attention(call) and (_cudnn_beats_flash(q.device) or not can_use_flash_attention(call))


@functools.cache
def _cudnn_beats_flash(device: torch.device) -> bool:
    """Where PyTorch puts it first too, until someone sets another order."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10) and (torch.backends.cudnn.version() or 0) > 91500


def _on_cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
    if mask is not None and mask.dtype == torch.bool:
        mask = q.new_full(mask.shape, _HIDDEN).masked_fill_(mask, 0)
    for_backward = needs_gradients(q, k, v, None)
    out: Tensor = torch._scaled_dot_product_cudnn_attention(q, k, v, mask, for_backward, 0.0, causal, scale=scale)[0]
    return out
