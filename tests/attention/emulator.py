"""An operator that runs the kernels' own source on the CPU. See tests/fakes/emulator."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p

import torch

from keel_attention.freshness import ROOT

LIBRARY = ROOT / "build/fake_gpu/libkeel_emulator_90.so"
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.bool]


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("dtype", c_int32), ("sizes", c_int64 * 4), ("strides", c_int64 * 4))


def operator(q, k, v, mask, keep, out, lse, scratch, plan, scale, query_gain, tolerance, density, piece, _stream):
    tensors = [
        Tensor(x.data_ptr(), DTYPES.index(x.dtype), tuple(x.shape), x.stride()) for x in (q, k, v, mask, out, keep)
    ]
    pointers = (c_void_p(x.data_ptr()) for x in (lse, scratch, plan))
    numbers = (c_float * 4)(scale, query_gain, tolerance, density)
    ctypes.CDLL(str(LIBRARY)).run((Tensor * 6)(*tensors), *pointers, numbers, piece)
    return 0
