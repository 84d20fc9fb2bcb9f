"""Attention into an output that the caller gives."""

import itertools
import random
import shutil

import pytest
import torch
from judge import assert_attends, noise

from keel_attention import attend, attention, native
from keel_attention.backends.pytorch import masks
from keel_attention.call import overlap
from keel_attention.errors import Unsupported

pytestmark = pytest.mark.oldest_torch
PATHS = {
    "int8": {"backend": "int8"},
    "precise": {"backend": "precise"},
    "int8, a head at a time": {"backend": "int8", "scratch_limit": 0},
    "pytorch": {"backend": "pytorch"},
    "pytorch, in pieces": {"backend": "pytorch", "scratch_limit": 0, "is_causal": True, "return_lse": True},
}


def output_of(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize(("queries", "keys"), [(150, 300), (5, 9000)], ids=["plain", "split keys"])
@pytest.mark.parametrize("padding", [0, 3], ids=["aligned", "unaligned"])
def test_only_a_slice_of_heads_of_a_larger_buffer_is_written(device, options, queries, keys, padding):
    q, k, v = noise(batch=2, queries=queries, keys=keys, dim=64, device=device)
    buffer = q.new_full((2, queries, 5, padding + 64), 7)
    out = buffer[:, :, 1:3, padding:].transpose(1, 2)
    assert output_of(attention(q, k, v, out=out, **options)) is out
    assert torch.equal(out, output_of(attention(q, k, v, **options)))
    out.fill_(7)
    assert (buffer == 7).all()


@pytest.mark.parametrize("options", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize("few_queries", [False, True])
def test_the_output_may_replace_q_in_a_fused_buffer(device, options, few_queries):
    heads, rows = (24, 4608) if device == "cuda" else (2, 9000 if few_queries else 300)
    q, k, v = torch.randn(1, rows, 3, heads, 64, device=device).bfloat16().permute(2, 0, 3, 1, 4)
    q = q[:, :, :5] if few_queries else q
    expected = output_of(attention(q, k, v, **options))
    attention(q, k, v, out=q, **options)
    assert torch.equal(q, expected)


def test_a_call_that_falls_back_or_has_no_keys_fills_it_too(device):
    q, k, v = noise(queries=20, keys=30, dim=384, device=device)
    out = torch.full_like(q, torch.nan)
    assert attend(q, k, v, backend="int8", out=out) is out
    assert_attends(out, q, k, v, bound=0.008)
    attention(q, k[:, :, :0], v[:, :, :0], out=out)
    assert not out.any()


def test_running_out_of_memory_halfway_does_not_attend_to_overwritten_queries(pytorch, monkeypatch):
    q, k, v = noise(batch=4, heads=4, queries=100, keys=100)
    out, whole, tries = q.clone(), masks.attend, itertools.count()

    def cramped(*piece):
        if next(tries) in (1, 3, 5):
            raise torch.OutOfMemoryError("no room")
        return whole(*piece)

    monkeypatch.setattr(masks, "attend", cramped)
    pytorch(out, k, v, out=out, return_lse=True, scratch_limit=1_000_000)
    assert next(tries) > 6
    assert_attends(out, q, k, v, bound=0.008)


def test_a_failed_launch_is_redone_on_pytorch_unless_q_may_be_gone(monkeypatch):
    q, k, v = noise(queries=20, keys=30)
    monkeypatch.setattr(native, "operator", lambda: lambda *_: -1)
    assert_attends(attend(q, k, v, backend="int8", out=torch.empty_like(q)), q, k, v, bound=0.008)
    with pytest.raises(Unsupported, match="may have overwritten q"):
        attend(q, k, v, backend="int8", out=q)


STORE = torch.zeros(4, 1, 2, 9, 8)
Q, K, V, MASK = STORE[:, :, :, :8]
BAD = [
    (TypeError, "out must be a torch.Tensor", [1]),
    (TypeError, "out must have q's dtype", Q.half()),
    (ValueError, "out must be on q's device", Q.to("meta")),
    (ValueError, r"out must be \[1, 2, 8, 8\]", Q[:, :1].clone()),
    (ValueError, "last stride of 1", Q.clone().mT),
    (ValueError, "not overlap itself", torch.zeros(8).expand(1, 2, 8, 8)),
    (ValueError, "not overlap itself", torch.zeros(999).as_strided((1, 2, 8, 8), (0, 64, 4, 1))),
    (ValueError, "not overlap k", STORE[1, :, :, 1:]),
    (ValueError, "not overlap v", V),
    (ValueError, "not overlap attn_mask", MASK),
    (ValueError, "the same view as q", STORE[0, :, :, 1:]),
    (ValueError, "needs gradients", Q.clone().requires_grad_()),
]


@pytest.mark.parametrize(("error", "message", "out"), BAD, ids=[message for _, message, _ in BAD])
def test_a_bad_output_is_refused_even_after_a_good_one(error, message, out):
    attention(Q, K, V, attn_mask=MASK, out=torch.empty(Q.shape))
    with pytest.raises(error, match=message):
        attention(Q, K, V, attn_mask=MASK, out=out)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    q, k, v = noise(queries=20, keys=30)
    out = torch.ones_like(q)
    loss = (out * torch.ones_like(q, requires_grad=True)).sum()
    attention(q, k, v, backend="int8", out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_views_overlap_exactly_when_they_hold_a_byte_in_common():
    dice, store = random.Random(0), torch.zeros(4096, dtype=torch.uint8)

    def view():
        dtype = dice.choice([torch.bool, torch.float16, torch.float32])
        shape, strides = [dice.randint(1, 3) for _ in range(3)], [dice.choice([0, 1, 2, 7, 12, 30]) for _ in range(3)]
        offset = dice.randrange(30)
        held = torch.arange(4096).view(-1, dtype.itemsize)[torch.arange(1024).as_strided(shape, strides, offset)]
        return store.view(dtype).as_strided(shape, strides, offset), set(held.flatten().tolist())

    for _ in range(500):
        (a, bytes_of_a), (b, bytes_of_b) = view(), view()
        assert overlap.between(a, b) == bool(bytes_of_a & bytes_of_b)


@pytest.mark.parametrize("backend", ["int8", "auto"])
def test_a_compiled_call_writes_into_a_slice(device, backend):
    def model(x, buffer):
        q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
        return attention(q, k, v, backend=backend, return_lse=True, out=buffer[:, :, 1:3].transpose(1, 2))[1]

    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" and shutil.which("cc") else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (50, 70):
        x, (ours, expected) = (
            torch.randn(1, rows, 3, 2, 64, device=device),
            torch.ones(2, 1, rows, 5, 64, device=device),
        )
        ours = ours.clone()
        with torch.compiler.set_stance("fail_on_recompile" if rows == 70 else "default"):
            assert torch.equal(compiled(x, ours), model(x, expected))
        assert torch.equal(ours, expected)
