"""K and V that a caller packs once and holds."""

import weakref

import pytest
import torch
from judge import assert_attends, noise

from keel_attention import attention, pack
from keel_attention.bench.inputs import reference
from keel_attention.call import route

pytestmark = [pytest.mark.windows, pytest.mark.oldest_torch]


@pytest.mark.parametrize("backend", ["int8", "precise"])
@pytest.mark.parametrize("masked", [False, True])
def test_attending_in_chunks_gives_the_whole_calls_bits(device, backend, masked):
    q, k, v = noise(batch=2, heads=2, queries=500, keys=500, device=device)
    q[0] += 8  # Its product with the keys is packed with them.
    mask = None
    if masked:
        mask = torch.rand(2, 1, 1, 500, device=device) / 2
        mask[0, ..., 100:300] = -torch.inf
    expected, expected_lse = attention(q, k, v, attn_mask=mask, backend=backend, scale=0.1, return_lse=True)
    packed, alive = pack(q, k, v, attn_mask=mask, scale=0.1, backend=backend), weakref.ref(k)
    del k, v, mask
    assert alive() is None
    out = torch.empty_like(q)
    for rows in (slice(0, 130), slice(130, 500)):
        _, lse = packed.attend(q[:, :, rows], return_lse=True, out=out[:, :, rows])
        assert torch.equal(lse, expected_lse[:, :, rows])
    assert torch.equal(out, expected)


@pytest.mark.parametrize("heads", [2, 6])
def test_other_queries_than_the_sampled_ones(device, heads):
    q, k, v = noise(heads=heads, key_heads=2, queries=900, keys=3000, device=device)
    packed = pack(q[:, :, :64], k, v)
    assert packed.nbytes < 0.55 * heads / 2 * (k.nbytes + v.nbytes)
    assert_attends(packed.attend(q), q, k, v)


@pytest.mark.parametrize(
    ("packed_at", "scale"), [(None, 0.1), (None, 0), (None, 0.05), (0, 0.1), (0, None), (-0.1, -0.08)]
)
def test_any_scale_can_attend_to_keys_that_were_packed_at_another(device, packed_at, scale):
    q, k, v = noise(device=device)
    q += 3 * torch.randn_like(q[:, :, :1])
    out, lse = pack(q, k + 1, v, scale=packed_at).attend(q, scale=scale, return_lse=True)
    scale = packed_at if scale is None else scale
    assert_attends(out, q, k + 1, v, scale=scale, bound=0.05)
    assert (lse - reference(q, k + 1, v, scale=scale)[1]).abs().max() < 0.2


def test_attending_again_makes_no_new_plan(monkeypatch):
    q, k, v = noise(queries=20, keys=30)
    packed = pack(q, k, v)
    first = packed.attend(q)
    monkeypatch.setattr(route, "make_route", None)
    assert torch.equal(packed.attend(q), first)


def test_what_does_not_fit_is_named():
    q, k, v = noise(heads=4, key_heads=2, queries=20, keys=30)
    with pytest.raises(ValueError, match="the same for all the queries"):
        pack(q, k, v, attn_mask=torch.rand(20, 30))
    with pytest.raises(ValueError, match="backend"):
        pack(q, k, v, backend="auto")
    with pytest.raises(ValueError, match="the 4 heads"):
        pack(q, k, v).attend(q[:, :2])
    with pytest.raises(ValueError, match="head size"):
        pack(q, k, v).attend(q[..., :64])
