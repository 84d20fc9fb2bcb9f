"""Inputs and comparisons that the attention tests share."""

import math

import torch

from keel_attention.bench.inputs import reference, relative_error, worst_row_error


def noise(batch=1, heads=2, queries=200, keys=700, dim=128, key_heads=None, dtype=torch.bfloat16, device="cpu"):
    shapes = [(batch, heads, queries, dim)] + 2 * [(batch, key_heads or heads, keys, dim)]
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def causal(q, k):
    return torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()


def assert_close(result, expected, bound=0.019):
    """The whole is within `bound`, and no row is past four times that: a mean can hide a broken tail."""
    assert result.shape == expected.shape
    assert result.isfinite().all()
    if expected.any():
        assert relative_error(result, expected) <= bound
        assert worst_row_error(result, expected) <= 4 * bound
    assert not result[~expected.any(-1)].any()


def assert_attends(result, q, k, v, mask=None, scale=None, bound=0.019):
    assert result.dtype == q.dtype
    assert_close(result, reference(q, k, v, mask, scale)[0], bound)


def additive(keep, dtype=torch.float32, fill=-math.inf):
    return torch.zeros(keep.shape, dtype=dtype, device=keep.device).masked_fill(~keep, fill)


def far_apart(values, axis, stride):
    """A copy whose steps along `axis` are `stride` elements. Memory between them is never touched."""
    strides = list(values.narrow(axis, 0, 1).contiguous().stride())
    strides[axis] = stride
    return torch.empty_strided(values.shape, strides, dtype=values.dtype, device=values.device).copy_(values)
