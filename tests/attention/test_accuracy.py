"""The error bounds, and inputs that other 8-bit kernels are known to get wrong."""

import pytest
import torch
from judge import assert_attends, assert_close, noise

from keel_attention.bench.inputs import FAMILIES, make, reference, relative_error


@pytest.mark.parametrize("keys", [30_000, 299_520])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_within_its_bound(int8, family, keys):
    queries, heads = (1024, 4) if int8.device == "cuda" else (128, 2) if keys == 30_000 else (64, 1)
    q, k, v = make(family, queries, keys, heads, device=int8.device)
    assert_attends(int8(q, k, v), q, k, v, bound=FAMILIES[family].bound)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "query_bias"])  # There the error is all QK's.
def test_precise_has_less_error(int8, family):
    q, k, v = make(family, 256, 4096, heads=2)
    expected = reference(q, k, v)[0]
    assert relative_error(int8(q, k, v, backend="precise"), expected) < 0.95 * relative_error(int8(q, k, v), expected)


@pytest.mark.parametrize("gain", [30, 100, 1e4])
def test_a_huge_unattended_value_spoils_nothing(int8, gain):
    q, k, v = noise(keys=4096)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, 5::1000, 0] = -30
    v[:, :, 5::1000] *= gain
    assert_attends(int8(q, k, v), q, k, v, bound=0.025)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("size", [50, 5e4])
def test_a_huge_unattended_key_in_every_tile_spoils_nothing(int8, backend, size):
    q, k, v = noise(keys=2048)
    q[..., :16] = 2
    k[:, :, 7::128, :16] = -size
    assert_attends(int8(q, k, v, backend=backend), q, k, v, bound=0.025)


@pytest.mark.parametrize("backend", ["int8", "precise"])
def test_a_tile_of_uneven_keys_whose_scores_are_all_negative(int8, backend):
    """One key of each tile is the mean key, so the kernels add next to nothing to make the scores positive."""
    q, k, v = noise(keys=256, dtype=torch.float32)
    offset = torch.randn(128).sign() / 2
    q, k = q - offset, k + offset
    k[:, :, 5], k[:, :, 9] = 0, 3 * k[:, :, 9]
    k[:, :, 128:] = -k[:, :, :128]
    bias = torch.where(torch.arange(256) < 128, 0.0, -6.0).index_fill(0, torch.tensor([5, 137]), -30)
    assert_attends(int8(q, k, v, bias, backend=backend), q, k, v, bias, bound=0.025)


@pytest.mark.parametrize(("keys", "every", "nats"), [(8192, 8192, 9), (512, 512, 8), (77, 77, 7), (2048, 128, 8)])
def test_sinks_with_no_value_leave_the_other_keys_their_weight(int8, keys, every, nats):
    q, k, v = noise(keys=keys)
    q[..., 0], k[..., 0] = 10, 0
    k[:, :, ::every], v[:, :, ::every] = 0, 0
    k[:, :, ::every, 0] = nats * 128**0.5 / 10
    assert_attends(int8(q, k, v), q, k, v, bound=0.03)


@pytest.mark.parametrize("masked", [False, True])
def test_an_offset_common_to_all_values_does_not_shrink(int8, masked):
    q, k, v = noise(keys=2048, dtype=torch.float32)
    q, v = 3 * q, v + 10
    mask = torch.zeros(200, 2048) if masked else None
    assert_attends(int8(q, k, v, mask), q, k, v, bound=0.004)


@pytest.mark.parametrize("keys", [12, 513])
def test_an_offset_common_to_all_keys_changes_nothing(int8, keys):
    q, k, v = noise(keys=keys, dtype=torch.float32)
    assert_attends(int8(q, k + 40 * torch.randn(128), v), q, k, v)


def test_queries_opposed_to_every_key(int8):
    q, k, v = noise(keys=600)
    offset = torch.randn(128).bfloat16()
    q, k = q - offset, k + offset
    assert_attends(int8(q, k, v), q, k, v, bound=0.025)


@pytest.mark.parametrize("keys", [256, 257, 2048])
def test_a_few_channels_that_hold_most_of_the_keys(int8, keys):
    q, k, v = noise(keys=keys)
    q[..., 3::32] /= 50
    k[..., 3::32] *= 50
    assert_attends(int8(q, k, v), q, k, v)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("size", [1e-20, 1e5, 1e30])
def test_values_of_any_size(int8, backend, size):
    q, k, v = noise()
    v *= size
    assert_attends(int8(q, k, v, backend=backend), q, k, v)


def test_queries_and_keys_of_very_different_size(int8):
    q, k, v = noise()
    q, k = q * 1e15, k * 1e-15
    assert_attends(int8(q, k, v), q, k, v)


@pytest.mark.parametrize("size", [300, 1e6])
def test_huge_logits_pick_the_best_key(int8, size):
    _, k, v = noise()
    assert_close(int8(k[:, :, :200] * size, k * size, v), v[:, :, :200].double())


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize(("keys", "value"), [(4096, 1000), (70_000, 1), (400_000, 1)])
def test_constant_values_come_out_exactly(int8, backend, keys, value):
    q = torch.zeros(1, 1, 16, 64, dtype=torch.float16)
    k = torch.randn(1, 1, 1000, 64).half().repeat(1, 1, keys // 1000 + 1, 1)[:, :, :keys]
    assert (int8(q, k, torch.full_like(k, value), backend=backend) == value).all()


@pytest.mark.parametrize("flatten", ["q", "k", "v", "channel", "constant k"])
def test_zeros_and_constants(int8, flatten):
    q, k, v = noise(keys=256, dim=64)
    if flatten == "constant k":
        k[:] = k[:, :, :1].clone()
    else:
        {"q": q, "k": k, "v": v, "channel": v[..., 7]}[flatten].zero_()
    assert_attends(int8(q, k, v), q, k, v)


@pytest.mark.parametrize("scale", [0, -0.1, 1e-30, 0.05])
@pytest.mark.parametrize("keys", [512, 333])
def test_any_finite_scale(int8, scale, keys):
    q, k, v = noise(keys=keys)
    assert_attends(int8(q, k, v, scale=scale), q, k, v, scale=scale)


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("where", ["q", "k", "v"])
def test_what_is_not_finite_shows_in_the_rows_that_see_it(int8, backend, bad, where):
    q, k, v = noise(queries=300, keys=300)
    expected = reference(q, k, v, torch.ones(300, 300, dtype=torch.bool).tril())[0]
    {"q": q, "k": k, "v": v}[where][0, 1, 150, 3] = bad
    spoiled = torch.zeros(1, 2, 300, dtype=torch.bool)
    spoiled[0, 1, 150 : 151 if where == "q" else None] = True
    out = int8(q, k, v, is_causal=True, backend=backend)
    assert torch.equal(~out.isfinite().all(-1), spoiled)
    assert_close(out[~spoiled], expected[~spoiled])
    assert not int8(q, k, v, backend=backend)[0, 1, 150].isfinite().all()
