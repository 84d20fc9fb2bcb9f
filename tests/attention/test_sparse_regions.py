"""What summaries would miss: small subjects, a new scene, and values that vary with their keys."""

import pytest
import torch
from torch.nn.functional import normalize

from keel_attention import Sparse, audit
from keel_attention.bench.inputs import reference, relative_error

SIDE = 16


def waves(places, dim):
    return (places @ (2 * torch.randn(3, dim)) + 6 * torch.randn(dim)).cos() * 2**0.5


def shot(rows, dim):
    """Frames of a smooth picture whose rows attend to their neighbours, as [q, k, v]."""
    places = torch.stack([rows // SIDE**2, rows // SIDE % SIDE, rows % SIDE], 1) / SIDE
    look = 1.4 * waves(places, dim) + 0.15 * torch.randn(2, len(rows), dim)
    return torch.cat([look * (64 / dim) ** 0.25, waves(places, dim) + 0.3 * torch.randn(1, len(rows), dim)])


def seek(qkv, queries, keys):
    """Makes some rows attend to others alone, by a direction of their own."""
    dim = qkv.shape[2]
    direction = 4 * dim**0.25 * normalize(torch.randn(dim), dim=0)
    qkv[0, queries], qkv[1, keys] = (direction + 0.4 * torch.randn(len(rows), dim) for rows in (queries, keys))
    qkv[2, keys] = 0.9 * torch.randn(dim) + 0.5 * torch.randn(len(keys), dim)


def assert_kept(int8, qkv, regions, tolerance, mask=None):
    q, k, v = qkv[:, None, None]
    with audit() as calls:
        out = int8(q, k, v, mask, sparse=Sparse(tolerance=tolerance))
    for rows in regions:
        assert relative_error(out[:, :, rows], reference(q[:, :, rows], k, v, mask)[0]) <= 3 * tolerance
    assert relative_error(out[:, :, ::3], reference(q[:, :, ::3], k, v, mask)[0]) <= 1.5 * tolerance
    assert calls[0].density < 0.3


@pytest.mark.parametrize(("rows", "dim", "tolerance"), [(4200, 64, 0.05), (7000, 128, 0.1)])
@pytest.mark.parametrize(("size", "other"), [(16, 0), (24, 0), (40, 0), (128, 0), (16, 16), (48, 16), (24, 128)])
def test_a_small_subject_is_not_lost(int8, rows, dim, tolerance, size, other):
    torch.manual_seed(size + other)
    qkv, regions = shot(torch.arange(rows), dim), torch.randperm(rows)[: size + other].split([size, other])
    regions = regions if other else regions[:1]
    for queries, keys in zip(regions, reversed(regions), strict=True):
        seek(qkv, queries, keys)
    assert_kept(int8, qkv, regions, tolerance)


def test_a_subject_under_a_key_mask_is_not_lost(int8):
    qkv, subject, bias = shot(torch.arange(4400), 64), torch.arange(5, 4400, 200), torch.randn(4400) / 2
    seek(qkv, subject, subject)
    bias[1000:1500] = -torch.inf
    assert_kept(int8, qkv, [subject], 0.05, bias)


def test_a_last_frame_that_shows_a_new_scene_is_not_lost(int8):
    rows = torch.arange(32 * SIDE**2).split([31 * SIDE**2, SIDE**2])
    assert_kept(int8, torch.cat([shot(part, 64) for part in rows], 1), rows[1:], 0.05)


@pytest.mark.parametrize(("dim", "offset"), [(64, 0), (128, 0), (40, 3)])
def test_values_that_follow_their_keys_need_few_tiles(int8, dim, offset):
    """No grouping helps such noise, and summaries alone lose nearly all of the output. It is of first order."""
    q, k = 0.2 * torch.randn(1, 2, 4200, dim) + offset / dim**0.5, torch.randn(1, 1, 4200, dim)
    v = (k @ torch.linalg.qr(torch.randn(dim, dim))[0] + 0.2) * (0.5 + torch.rand(dim))
    bias = torch.randn(4200) / 4
    out = int8(q, k + offset, v, bias, sparse=Sparse(density=0.05, exact_rows=[(0, 100)]))
    expected = reference(q[:, :, ::5], k, v, bias)[0]
    mean = expected.mean(2, keepdim=True)
    assert relative_error(out[:, :, ::5] - mean, expected - mean) < 0.3


def test_the_term_is_left_out_where_it_would_do_harm(int8):
    """Half of the queries are far from the mean, where a linear term overshoots, and see only keys that have none."""
    q, k, v = torch.zeros(3, 1, 1, 4352, 64)
    q[..., 1:], k[..., 1:] = torch.randn(2, 4352, 63)
    q[..., :2176, 1:] *= 0.01
    k[..., 2176:, 1:] *= 0.01
    q[..., 0] = k[..., 0] = torch.tensor([12.0, -12.0]).repeat_interleave(2176)
    v = 1 + k.roll(1, 3).index_fill(3, torch.tensor(1), 0)
    out = int8(q, k, v, sparse=Sparse(density=0.02))
    assert relative_error(out[:, :, ::5], reference(q[:, :, ::5], k, v)[0]) < 0.02
