"""Lengths and offsets past every 32-bit limit."""

import os

import pytest
import torch
from judge import assert_attends, assert_close, far_apart, noise
from torch.nn.attention import SDPBackend, sdpa_kernel

from keel_attention import attention
from keel_attention.backends.pytorch import masks
from keel_attention.bench.inputs import sampled_error

HEADS, DIM = 56, 128
untouched_memory_is_free = pytest.mark.skipif(os.name == "nt", reason="Windows commits memory that is never touched")


def require_gigabytes(device, count):
    if device == "cuda" and torch.cuda.mem_get_info()[1] < count * 1e9:
        pytest.skip(f"needs a GPU with {count} GB")


def overlapping_heads(rows, device):
    """H3's 56 heads in the memory of one: each head starts a row after the one before."""
    storage = torch.randn(rows + HEADS, DIM, dtype=torch.bfloat16, device=device)
    return storage.as_strided((1, HEADS, rows, DIM), (0, DIM, DIM, 1))


@pytest.mark.parametrize("keys", [299_520, 299_521, 314_437, 335_000])
def test_the_best_key_is_last_in_the_last_head(int8, keys):
    on_gpu = int8.device == "cuda"
    if not on_gpu and keys != 299_521:
        pytest.skip("the CPU reference takes a minute for each length, so it runs the first that others refuse")
    require_gigabytes(int8.device, 16)
    q = torch.randn(1, HEADS, 128 if on_gpu else 1, DIM, dtype=torch.bfloat16, device=int8.device)
    if on_gpu:
        k, v = (torch.randn(1, keys, HEADS, DIM, dtype=q.dtype, device="cuda").transpose(1, 2) for _ in range(2))
    else:
        k, v = (overlapping_heads(keys, "cpu") for _ in range(2))
    k[0, -1, -1] = 3 * q[0, -1, -1]
    out = int8(q, k, v)
    assert_close(out[0, -1, -1:], v[0, -1, -1:].double())
    assert_attends(out[:, ::11], q[:, ::11], k[:, ::11], v[:, ::11])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"backend": "int8"}, {"kernel": "portable"}, {"backend": "pytorch"}], ids=str)
def test_an_output_of_more_than_2_to_the_31_elements(options):
    require_gigabytes("cuda", 16)
    q = torch.randn(1, 299_700, HEADS, DIM, dtype=torch.bfloat16, device="cuda").transpose(1, 2)
    _, k, v = noise(heads=HEADS, keys=300, device="cuda")
    out = attention(q, k, v, **options)
    for rows in (slice(0, 100), slice(299_500, None)):
        assert_attends(out[:, :, rows], q[:, :, rows], k, v)


def test_more_than_299_594_queries(int8):
    q, k, v = noise(heads=1, queries=299_700, keys=5, dim=64)
    assert_attends(int8(q, k, v), q, k, v)


@untouched_memory_is_free
@pytest.mark.parametrize("backend", ["int8", "pytorch"])
@pytest.mark.parametrize("which", range(3), ids=["q", "k", "v"])
@pytest.mark.parametrize(
    ("axis", "stride"), [(0, 2**31 + 64), (1, 2**31 + 64), (2, 2**24)], ids=["batch", "head", "row"]
)
def test_offsets_past_2_to_the_31_and_32(int8, backend, which, axis, stride):
    require_gigabytes(int8.device, 12)
    tensors = noise(batch=3, heads=3, queries=300, keys=300, device=int8.device)
    expected = int8(*tensors, backend=backend)
    tensors[which] = far_apart(tensors[which], axis, stride)
    torch.testing.assert_close(
        int8(*tensors, backend=backend), expected, atol=0 if backend == "int8" else 0.004, rtol=0
    )


@untouched_memory_is_free
def test_mask_offsets_past_2_to_the_32(int8):
    q, k, v = noise(queries=300, device=int8.device)
    keep = torch.rand(300, 700, device=int8.device) < 0.5
    assert torch.equal(int8(q, k, v, far_apart(keep, 0, 2**24)), int8(q, k, v, keep))


@pytest.mark.oldest_torch
@untouched_memory_is_free
def test_pytorch_gets_only_compact_groups_of_heads(pytorch, monkeypatch):
    pieces, attend = [], masks.attend
    monkeypatch.setattr(masks, "attend", lambda *args: pieces.append(args[:3]) or attend(*args))
    q, k, v = noise(heads=8, queries=300, keys=300)
    out = pytorch(q, far_apart(k, 2, 2**23), v, scratch_limit=700_000)
    assert_attends(out, q, k, v, bound=0.008)
    assert len(pieces) == 4
    assert all(x.is_contiguous() and x.shape[1] == 2 for piece in pieces for x in piece)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "allowed", [[SDPBackend.EFFICIENT_ATTENTION], [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]]
)
def test_pytorch_on_h3s_fused_view_at_110_000_rows(pytorch, allowed):
    require_gigabytes("cuda", 12)
    fused = torch.randn(110_000, 3, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    q, k, v = (fused[None, :, part].transpose(1, 2) for part in range(3))
    q = q[:, :, ::100]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with sdpa_kernel(allowed):
        out = pytorch(q, k, v)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes <= 128 << 20
    assert sampled_error(out, q, k, v) < 0.005


@pytest.mark.oldest_torch
@pytest.mark.gpu
def test_auto_notices_that_cudnn_was_switched_off():
    """Without it, PyTorch would take these far-flung keys in slow pieces."""
    require_gigabytes("cuda", 12)
    fused = torch.randn(110_000, 3, HEADS, DIM, dtype=torch.bfloat16, device="cuda")
    q, k, v = (fused[None, :, part].transpose(1, 2) for part in range(3))
    q = q[:, :, :128]
    attention(q, k, v)
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.equal(attention(q, k, v), attention(q, k, v, backend="int8"))
