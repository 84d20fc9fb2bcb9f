"""The other forms of input that `scaled_dot_product_attention` takes."""

import pytest
import torch
from judge import assert_attends, assert_close, noise
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention

from keel_attention import attention

pytestmark = pytest.mark.oldest_torch
BOUNDS = {"auto": 0.008, "int8": 0.025}
# The axes before the last two of q, k and v, and the mask's shape.
AXES = [
    ((), (), (), None),
    ((), (), (), (20, 150)),
    ((3,), (3,), (3,), None),
    ((3,), (3,), (3,), (3, 1, 150)),
    ((3,), (), (), (150,)),
    ((4,), (2,), (2,), (4, 20, 150)),
    ((2, 3), (1, 3), (1, 3), None),
    ((1, 3), (2, 3), (3,), (2, 1, 1, 150)),
    ((2, 1), (2, 3), (2, 3), None),
    ((2, 4), (2, 2), (2, 1), None),
    ((2, 3, 4), (2, 3, 2), (2, 3, 2), (20, 150)),
    ((2, 3, 2), (2, 1, 2), (3, 2), (2, 1, 1, 20, 150)),
    ((2, 1, 2, 2), (1, 3, 1, 2), (2,), (3, 1, 2, 1, 150)),
]


def inputs(axes, device):
    *leading, mask_shape = axes
    rows = (20, 150, 150)
    q, k, v = (torch.randn(*x, n, 64, device=device).bfloat16() for x, n in zip(leading, rows, strict=True))
    return q, k, v, None if mask_shape is None else torch.rand(mask_shape, device=device) < 0.7


def in_float64(q, k, v, mask):
    grouped = q.ndim > 2 and k.ndim > 2 and q.shape[-3] > k.shape[-3] > 1
    return scaled_dot_product_attention(q.double(), k.double(), v.double(), mask, enable_gqa=grouped)


@pytest.mark.parametrize("backend", BOUNDS)
@pytest.mark.parametrize("axes", AXES, ids=str)
def test_any_axes_give_pytorchs_result(device, backend, axes):
    q, k, v, mask = inputs(axes, device)
    expected = in_float64(q, k, v, mask)
    assert_close(attention(q, k, v, attn_mask=mask, backend=backend), expected, BOUNDS[backend])
    out = q.new_empty(expected.shape)
    result, lse = attention(q, k, v, attn_mask=mask, backend=backend, return_lse=True, out=out)
    assert result is out and lse.shape == expected.shape[:-1]
    assert_close(out, expected, BOUNDS[backend])


@pytest.mark.parametrize("axes", [AXES[3], AXES[9], AXES[11]], ids=str)
def test_they_compile_too(axes):
    q, k, v, mask = inputs(axes, "cpu")
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(compiled(q, k, v, attn_mask=mask), attention(q, k, v, attn_mask=mask))


def test_three_axes_give_a_contiguous_result(int8):
    assert int8(*inputs(AXES[2], int8.device)).is_contiguous()


def test_an_output_whose_batch_axes_do_not_merge_is_refused():
    q = torch.zeros(2, 3, 1, 8, 64)
    with pytest.raises(ValueError, match="batch axes must merge"):
        attention(q, q, q, out=torch.empty(3, 2, 1, 8, 64).transpose(0, 1))


@pytest.mark.parametrize("backend", BOUNDS)
@pytest.mark.parametrize(("queries", "keys"), [(40, 200), (150, 150)])
@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
def test_a_causal_bias_is_read_for_what_it_means(device, backend, bias, queries, keys):
    q, k, v = noise(queries=queries, keys=keys, device=device)
    keep = torch.ones(queries, keys, dtype=torch.bool, device=device)
    keep = keep.tril(keys - queries if bias is causal_lower_right else 0)
    assert_attends(
        attention(q, k, v, attn_mask=bias(queries, keys), backend=backend), q, k, v, keep, bound=BOUNDS[backend]
    )
    with pytest.raises(ValueError, match="attn_mask is for"):
        attention(q, k, v, attn_mask=bias(queries, keys + 1), backend=backend)


@pytest.mark.parametrize("backend", BOUNDS)
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "attn_mask": True}], ids=["whole", "in pieces"])
def test_autocast_sets_the_dtype_on_every_path(device, backend, options):
    q, k, v = noise(queries=30, keys=40, dtype=torch.float32, device=device)
    options = options | {"backend": backend, "attn_mask": torch.randn(40, device=device) if options else None}
    assert attention(q, k, v, **options).dtype == torch.float32
    with torch.autocast(device, torch.bfloat16):
        out, (_, lse) = attention(q, k, v, **options), attention(q, k, v, return_lse=True, **options)
        assert attention(q.double(), k.double(), v.double()).dtype == torch.float64
    cast = [x.bfloat16() for x in (q, k, v)]
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, attention(*cast, **options))
    assert torch.equal(lse, attention(*cast, return_lse=True, **options)[1])


def test_a_key_hidden_from_one_head_of_a_group_does_not_spoil_that_head(int8):
    q, k, v = noise(heads=4, key_heads=2, queries=30, keys=300)
    k[:, :, ::50] *= 300
    v[:, :, ::50] *= 300
    keep = torch.ones(1, 4, 1, 300, dtype=torch.bool)
    keep[:, ::2, :, ::50] = False
    assert_attends(int8(q, k, v, keep)[:, ::2], q[:, ::2], k, v, keep[:, ::2])
