"""Masks and causal calls, on the kernels and on the PyTorch path alike."""

import math

import pytest
import torch
from judge import additive, assert_attends, causal, noise

from keel_attention.bench.inputs import FAMILIES, reference

FORMS = [(700,), (200, 700), (2, 1, 1, 700), (1, 2, 1, 700), (2, 1, 200, 700), (2, 2, 200, 700), (200, 1)]
FILLS = [
    (torch.bool, None),
    (torch.float32, -math.inf),
    (torch.bfloat16, torch.finfo(torch.bfloat16).min),
    (torch.float32, torch.finfo(torch.float32).min / 4),
    (torch.float16, torch.finfo(torch.float16).min),
    (torch.float16, torch.finfo(torch.float16).min / 4),
]


@pytest.fixture(params=["int8", "precise", "pytorch"])
def attention(request, int8):
    return lambda *inputs, **options: int8(*inputs, backend=request.param, **options)


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_broadcast_form(attention, form):
    q, k, v = noise(batch=2, dim=64)
    keep = torch.rand(form) < 0.6
    assert_attends(attention(q, k, v, keep), q, k, v, keep)
    bias = torch.randn(form)
    assert_attends(attention(q, k, v, bias), q, k, v, bias)


@pytest.mark.parametrize(("dtype", "fill"), FILLS, ids=str)
@pytest.mark.parametrize("rows", [1, 200])
def test_hidden_rows_give_zeros_and_hidden_tiles_nothing(attention, dtype, fill, rows):
    q, k, v = noise(batch=2, heads=1)
    keep = torch.rand(2, 1, rows, 700) < 0.5
    keep[..., :300] = False
    keep[1, 0, -1] = False
    out, lse = attention(q, k, v, keep if dtype == torch.bool else additive(keep, dtype, fill), return_lse=True)
    assert_attends(out, q, k, v, keep)
    assert torch.equal(lse.isneginf(), ~keep.any(-1).expand_as(lse))
    assert not attention(q, k, v, keep if dtype == torch.bool else additive(keep, dtype, fill))[1, 0, -1].any()


@pytest.mark.oldest_torch
@pytest.mark.windows
@pytest.mark.parametrize(("dtype", "fill"), FILLS, ids=str)
def test_cross_attention_to_a_padded_and_an_empty_prompt(attention, dtype, fill):
    q, k, v = noise(batch=2, keys=77, dim=64)
    keep = torch.arange(77) < torch.tensor([20, 0]).view(2, 1, 1, 1)
    assert_attends(attention(q, k, v, keep if dtype == torch.bool else additive(keep, dtype, fill)), q, k, v, keep)


@pytest.mark.parametrize("shape", [(700,), (200, 700)])
def test_a_mask_that_hides_nothing_changes_nothing(int8, shape):
    q, k, v = noise()
    plain = int8(q, k, v).float()
    for mask in (torch.ones(shape, dtype=torch.bool), torch.zeros(shape)):
        torch.testing.assert_close(int8(q, k, v, mask).float(), plain, atol=1e-3, rtol=0.008)


@pytest.mark.parametrize("expand", [False, True])
def test_what_hidden_keys_hold_does_not_matter(int8, expand):
    q, k, v = noise(batch=2, keys=256, dim=64)
    keep = (torch.arange(256) < torch.tensor([200, 37]).view(2, 1, 1, 1)).to(int8.device)
    hidden = ~keep.mT.cpu()
    mask = keep.expand(2, 2, 200, 256) if expand else keep
    out = int8(q, k.masked_fill(hidden, 1e30), v.masked_fill(hidden, -1e4), mask)
    assert torch.equal(out, int8(q, k, v, mask))
    assert_attends(out, q, k, v, keep.cpu())


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("level", [-40_000.0, 5_000.0])
def test_large_finite_biases_are_only_biases(attention, rows, level):
    q, k, v = noise()
    bias = level + torch.randn(rows, 700) / 2
    assert_attends(attention(q, k, v, bias), q, k, v, bias)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("level", [-30.0, -4e4, -5e4, -1e6])
@pytest.mark.parametrize("padding", [20, 150])
def test_causal_rows_that_see_only_a_very_low_bias(int8, backend, level, padding):
    q, k, v = noise(queries=300, keys=300, dim=64)
    bias = torch.where(torch.arange(300) < padding, level, 0)
    mask = bias + additive(causal(q, k))
    out, lse = int8(q, k, v, bias, is_causal=True, return_lse=True, backend=backend)
    assert_attends(out, q, k, v, mask, bound=0.019 if level > -1e6 else 0.04)  # There float32 has steps of 1/8.
    torch.testing.assert_close(lse.double(), reference(q, k, v, mask)[1], atol=0.06, rtol=3e-7)


@pytest.mark.parametrize("last", [1e-4, 1e-30])
def test_a_bias_that_fades_along_the_keys(int8, last):
    q, k, v = noise(keys=8000)
    bias = torch.linspace(0, math.log(last), 8000)
    assert_attends(int8(q, k, v, bias), q, k, v, bias)


@pytest.mark.parametrize("loud", [1, 40])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_a_gentle_bias_weighs_numerator_and_denominator_alike(int8, loud, dim):
    q, k, v = noise(keys=1024, dim=dim, dtype=torch.float32)
    bias = 0.65 * torch.rand(1024)
    v[:, :, ::300] *= loud
    out, lse = int8(q, k, v, bias, return_lse=True)
    assert_attends(out, q, k, v, bias, bound=0.019 if loud == 1 else FAMILIES["value_outliers"].bound)
    torch.testing.assert_close(lse.double(), reference(q, k, v, bias)[1], atol=0.01, rtol=0)
    assert_attends(int8(3 * q, k, v * 0 + 1, bias), 3 * q, k, v * 0 + 1, bias, bound=0.002)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("rows", [1, 200])
def test_a_mask_entry_that_is_not_finite_shows(int8, bad, rows):
    bias = torch.zeros(rows, 700)
    bias[0, 300] = bad
    spoiled = ~int8(*noise(), bias).isfinite().all(-1)
    assert torch.equal(spoiled, (bias != 0).any(-1).expand_as(spoiled))


@pytest.mark.windows
def test_a_band_with_hidden_visible_and_mixed_tiles(attention):
    q, k, v = noise(heads=1, queries=600, keys=9008, dim=64)
    band = (torch.arange(9008) - 15 * torch.arange(600)[:, None]).abs() < 2000
    assert_attends(attention(q, k, v, band), q, k, v, band)


def test_grouped_heads_with_a_key_mask_for_each_query_head(attention):
    q, k, v = noise(heads=4, key_heads=2, queries=50)
    keep = torch.rand(4, 1, 700) < 0.5
    assert_attends(attention(q, k, v, keep), q, k, v, keep)


@pytest.mark.parametrize(("queries", "keys"), [(700, 700), (130, 900), (900, 130)])
def test_causal_rows_count_from_the_first_key(attention, queries, keys):
    q, k, v = noise(heads=1, queries=queries, keys=keys)
    assert_attends(attention(q, k, v, is_causal=True), q, k, v, causal(q, k))
    keep = torch.rand(keys) < 0.7
    out, lse = attention(q, k, v, keep, is_causal=True, return_lse=True)
    assert_attends(out, q, k, v, causal(q, k) & keep)
    torch.testing.assert_close(lse.double(), reference(q, k, v, causal(q, k) & keep)[1], atol=0.06, rtol=0)
