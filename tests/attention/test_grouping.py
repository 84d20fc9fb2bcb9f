"""Ordering rows for a sparse call, at the lengths where the shape of its trees changes."""

import functools

import pytest
import torch
from test_sparse import scene
from torch.nn.functional import normalize

from keel_attention import Sparse, attention
from keel_attention.bench.inputs import relative_error, worst_row_error

pytestmark = pytest.mark.usefixtures("short_sparse_calls")

# A subtree holds up to 1,152 rows.
SHAPES = [
    pytest.param(1152, 1152, [], id="one whole subtree"),
    pytest.param(1153, 1153, [], id="a last unit of one row"),
    pytest.param(2400, 300, [], id="trees of unequal depth"),
    pytest.param(2800, 2801, [], id="the shorter list has the larger node"),
    pytest.param(1700, 1700, [(3, 1300)], id="exact rows in several subtrees"),
]


def assert_loses_no_row(run, queries, keys, exact_rows):
    """Each query seeks one key, and no key is sought twice before all have been."""
    k, v = normalize(torch.randn(1, 1, keys, 64), dim=3), torch.randn(1, 1, keys, 64)
    sought = torch.randperm(queries) % keys
    out = run(320 * k[:, :, sought], k, v, sparse=Sparse(density=1, exact_rows=exact_rows))
    assert worst_row_error(out, v[:, :, sought]) < 0.05


@pytest.mark.parametrize(("queries", "keys", "exact_rows"), SHAPES)
def test_no_row_is_lost(int8, queries, keys, exact_rows):
    assert_loses_no_row(int8, queries, keys, exact_rows)


@pytest.mark.parametrize("kernel", ["portable", "hopper"])
@pytest.mark.parametrize(("queries", "keys", "exact_rows"), SHAPES[1:])
def test_the_kernels_source_loses_no_row(emulate, kernel, queries, keys, exact_rows):
    emulate()
    assert_loses_no_row(functools.partial(attention, backend="int8", kernel=kernel), queries, keys, exact_rows)


@pytest.mark.parametrize("kernel", ["portable", "hopper"])
def test_the_kernels_source_groups_as_well_as_the_reference(emulate, kernel):
    qkv = scene(queries=2400, keys=2400, dim=32, sharpness=2)
    exact = attention(*qkv, backend="pytorch")

    def error():
        return relative_error(attention(*qkv, backend="int8", kernel=kernel, sparse=Sparse(density=0.15)), exact)

    on_reference = error()
    emulate()
    assert error() <= 1.25 * on_reference < 0.15
