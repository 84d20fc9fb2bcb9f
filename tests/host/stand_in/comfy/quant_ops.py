"""Quantised weights, and in `ck` the few operations of comfy-kitchen's that the video models use."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

QUANT_ALGOS = {
    "int8_tensorwise": {"comfy_tensor_layout": "TensorWiseINT8Layout", "quantize_input": False},
    "float8_e4m3fn": {"comfy_tensor_layout": "TensorCoreFP8E4M3Layout"},
}


@dataclass(frozen=True)
class Parameters:
    scale: torch.Tensor
    orig_dtype: torch.dtype
    orig_shape: tuple


class QuantizedTensor:
    def __init__(self, codes, layout, parameters):
        self._qdata, self._layout_cls, self._params = codes, layout, parameters
        self.dtype, self.shape, self.data_ptr = parameters.orig_dtype, parameters.orig_shape, codes.data_ptr

    @classmethod
    def from_float(cls, values, layout, per_channel=False, scale=None):
        if per_channel:
            step = values.float().abs().amax(-1, keepdim=True) / 127
            codes = (values / step).round().to(torch.int8)
        else:
            step = values.float().abs().amax() / 448 if scale == "recalculate" else torch.ones(())
            codes = (values / step).to(torch.float8_e4m3fn)
        return cls(codes, layout, Parameters(step, values.dtype, values.shape))

    def dequantize(self):
        return (self._qdata.float() * self._params.scale).to(self.dtype)

    def clone(self):
        return QuantizedTensor(self._qdata.clone(), self._layout_cls, replace(self._params))


def _turn(pairs, matrices):
    return (matrices * pairs.unsqueeze(-2)).sum(-1).to(pairs.dtype)


class ck:
    @staticmethod
    def list_backends():
        return {"eager": {"available": True, "disabled": False}}

    @staticmethod
    def adaln(x, scale, shift, eps):
        return (functional.layer_norm(x.float(), x.shape[-1:], eps=eps) * (scale.float() + 1) + shift).to(x.dtype)

    @staticmethod
    def rms_adaln(x, scale, shift, eps=1e-6):
        return (functional.rms_norm(x.float(), x.shape[-1:], eps=eps) * (scale.float() + 1) + shift).to(x.dtype)

    @staticmethod
    def apply_rope1(x, matrices):
        return _turn(x.unflatten(-1, (-1, 2)), matrices).flatten(-2)

    @staticmethod
    def rms_rope_split_half_(q, k, matrices, q_gain, k_gain, epsilon, rot_dim):
        for x, gain in ((q, q_gain), (k, k_gain)):
            for head in x.split(1, dim=2):  # The real one works in place, and takes no memory to speak of.
                head.copy_(functional.rms_norm(head, gain.shape, gain, epsilon))
                pairs = head[..., :rot_dim].unflatten(-1, (2, -1)).transpose(-1, -2)
                pairs.copy_(_turn(pairs, matrices))
