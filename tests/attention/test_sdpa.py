"""Which of PyTorch's kernels the PyTorch path runs."""

import logging
from types import SimpleNamespace

import pytest
import torch
from judge import assert_attends, assert_close, causal, noise
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from keel_attention.backends.pytorch import sdpa
from keel_attention.call import layouts

pytestmark = pytest.mark.oldest_torch
ON_WINDOWS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]


class Operators(TorchDispatchMode):
    """The names of those that run."""

    names = ""

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        self.names += f" {operator}"
        return operator(*arguments, **(options or {}))


@pytest.fixture
def card(monkeypatch):
    """CPU tensors pass for those of an RTX card under Windows, whose cuDNN operator counts its calls."""
    card = SimpleNamespace(calls=0, flash=False, data_centre=False, error=None)
    real = torch._scaled_dot_product_cudnn_attention

    def cudnn(q, k, v, bias, for_backward, dropout, is_causal, *, scale):
        card.calls += 1
        if card.error:
            raise card.error
        meta = [None if x is None else x.to("meta") for x in (q, k, v, bias)]
        real(*meta, for_backward, dropout, is_causal, scale=scale)  # It takes these arguments.
        assert bias is None or bias.dtype == q.dtype
        return (sdpa.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal, scale=scale, enable_gqa=True),)

    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(layouts, "gpu_index", lambda _: None)
    monkeypatch.setattr(torch, "_scaled_dot_product_cudnn_attention", cudnn)
    monkeypatch.setattr(sdpa, "can_use_cudnn_attention", lambda _: torch.backends.cuda.cudnn_sdp_enabled())
    monkeypatch.setattr(sdpa, "can_use_flash_attention", lambda _: card.flash)
    monkeypatch.setattr(sdpa, "_cudnn_beats_flash", lambda _: card.data_centre)
    monkeypatch.setattr(sdpa, "_cudnn_failed", set())
    return card


def large(**options):
    return noise(heads=4, queries=256, keys=40, **options)


@pytest.mark.parametrize(("flash", "data_centre", "calls"), [(False, False, 1), (True, False, 0), (True, True, 1)])
def test_cudnn_runs_unless_flash_is_there_and_faster(card, pytorch, flash, data_centre, calls):
    card.flash, card.data_centre = flash, data_centre
    pytorch(*large())
    assert card.calls == calls


def test_cudnn_is_left_out_when_it_is_turned_off_or_the_call_is_small(card, pytorch):
    pytorch(*large())
    with sdpa_kernel(SDPBackend.MATH):
        pytorch(*large())
    pytorch(*noise(queries=16, keys=16))
    assert card.calls == 1


def test_cudnn_gets_the_mask_the_scale_and_causality(card, pytorch):
    q, k, v = large(key_heads=2)
    for keep in (torch.rand(40) < 0.5, torch.rand(256, 40) < 0.1):
        assert_attends(pytorch(q, k, v, attn_mask=keep, scale=0.05), q, k, v, keep, 0.05, bound=0.008)
    assert_attends(pytorch(q, k, v, is_causal=True), q, k, v, causal(q, k), bound=0.008)
    assert card.calls == 3


@pytest.mark.parametrize("key_heads", [4, 2])
def test_a_broken_cudnn_costs_one_warning(card, pytorch, caplog, key_heads):
    card.error = RuntimeError("cuDNN Frontend error: No execution plans support the graph.")
    q, k, v = large(key_heads=key_heads)
    with caplog.at_level(logging.WARNING, "keel"):
        assert_attends(pytorch(q, k, v), q, k, v, bound=0.008)
        card.calls = 0
        pytorch(q, k, v)
    assert card.calls == 0
    assert caplog.text.count("No execution plans") == 1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), torch.AcceleratorError("CUDA error: out of memory")]
)
def test_running_out_of_memory_is_not_held_against_cudnn(card, pytorch, error):
    card.error = error
    pytorch(*large())
    card.error, card.calls = None, 0
    pytorch(*large())
    assert card.calls == 1


def test_grouped_heads_are_repeated_for_a_kernel_that_needs_equal_ones(pytorch, monkeypatch):
    real, heads = sdpa.scaled_dot_product_attention, []
    monkeypatch.setattr(torch, "_fused_sdp_choice", lambda *_, **__: SDPBackend.MATH.value)
    monkeypatch.setattr(
        sdpa, "scaled_dot_product_attention", lambda *x, **o: heads.append(x[1].shape[1]) or real(*x, **o)
    )
    q, k, v = noise(batch=2, heads=6, key_heads=2, queries=20, keys=30)
    assert_attends(pytorch(q, k, v), q, k, v, bound=0.008)
    assert heads == [6]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"return_lse": True, "scratch_limit": 0}], ids=str)
@pytest.mark.parametrize("mask_heads", [1, 4])
def test_hidden_keys_may_hold_anything(device, pytorch, options, mask_heads):
    q, k, v = noise(heads=4, key_heads=2, queries=60, keys=50, device=device)
    keep = (torch.rand(1, mask_heads, 1, 50, device=device) < 0.7) & (torch.arange(50, device=device) < 30)
    spoilt = [x.index_fill(2, torch.arange(30, 50, device=device), torch.nan) for x in (k, v)]
    result = pytorch(q, *spoilt, attn_mask=keep, **options)
    out = result[0] if "return_lse" in options else result
    assert_attends(out, q, k, v, keep & causal(q, k) if "is_causal" in options else keep, bound=0.008)


def test_a_last_piece_of_one_row_under_a_mask_for_each_grouped_head(device, pytorch):
    q, k, v = noise(heads=4, key_heads=2, queries=241, keys=50, device=device)
    keep = torch.rand(1, 4, 241, 50, device=device) < 0.5
    assert_attends(pytorch(q, k, v, attn_mask=keep, return_lse=True, scratch_limit=0)[0], q, k, v, keep, bound=0.008)


@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True}, {"attn_mask": torch.arange(600) < 500}], ids=["plain", "causal", "mask"]
)
@pytest.mark.parametrize("copied", [False, True])
def test_without_a_fused_kernel_the_scores_keep_to_the_scratch_limit(pytorch, monkeypatch, options, copied):
    """As for bfloat16 on an RTX 20 card."""
    real, scores = sdpa.attend, []
    monkeypatch.setattr(
        sdpa, "attend", lambda q, k, *x: scores.append(q[..., 0].numel() * k.shape[2]) or real(q, k, *x)
    )
    q, k, v = noise(heads=4, key_heads=2, queries=600, keys=600, dim=16)
    v = v.mT.contiguous().mT if copied else v
    expected = pytorch(q, k, v, scratch_limit=2 << 20, **options)
    assert len(scores) <= 2
    scores.clear()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(pytorch(q, k, v, scratch_limit=2 << 20, **options), expected, bound=0.008)
    assert 16 * max(scores) <= 2 << 20


def test_grouped_heads_are_never_repeated_past_32_bit_offsets(pytorch, monkeypatch):
    repeated = []
    monkeypatch.setattr(sdpa, "attend", lambda q, k, *_: repeated.append(q.shape[1] * k[0, 0].numel()) or q)
    k = torch.empty(1, 8, 600_000, 128, dtype=torch.bfloat16, device="meta")
    pytorch(k.new_empty(1, 32, 1, 128), k, k)
    assert len(repeated) > 1 and max(repeated) < 1 << 31


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_row_with_an_odd_stride_is_copied_first(device, pytorch, dtype, monkeypatch):
    real, strides = sdpa.attend, []
    monkeypatch.setattr(sdpa, "attend", lambda *x: strides.append(x[0].stride(2)) or real(*x))
    q, k, v = noise(heads=1, queries=1, keys=30, dim=64, dtype=dtype, device=device)
    assert_attends(pytorch(q.as_strided(q.shape, (64, 64, 67, 1)), k, v), q, k, v, bound=0.008)
    assert strides == [64]


def test_a_mask_that_starts_at_an_odd_address(device, pytorch):
    q, k, v = noise(heads=4, queries=256, keys=64, device=device)
    bias = torch.randn(256, 72, device=device).bfloat16()[:, 1:65]
    assert_attends(pytorch(q, k, v, attn_mask=bias), q, k, v, bias, bound=0.008)


@pytest.mark.gpu
@pytest.mark.parametrize("key_heads", [8, 2])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("allowed", "expected"), [(ON_WINDOWS, "cudnn"), (ON_WINDOWS[:2], "efficient")])
def test_without_flash_a_real_card_runs_a_fused_kernel(pytorch, allowed, expected, masked, key_heads):
    q, k, v = noise(heads=8, key_heads=key_heads, queries=300, keys=700, device="cuda")
    keep = torch.rand(300, 700, device="cuda") < 0.5 if masked else None
    with sdpa_kernel(allowed, set_priority=True), Operators() as ran:
        out = pytorch(q, k, v, attn_mask=keep)
    assert f"_scaled_dot_product_{expected}_attention" in ran.names
    assert_attends(out, q, k, v, keep, bound=0.008)


@pytest.mark.gpu
def test_gradients_flow_through_cudnn(pytorch):
    q, k, v = (x.requires_grad_() for x in noise(heads=8, queries=256, keys=256, device="cuda"))
    with sdpa_kernel(ON_WINDOWS, set_priority=True):
        ours, theirs = (
            torch.autograd.grad(run(q, k, v).square().sum(), k)[0]
            for run in (pytorch, sdpa.scaled_dot_product_attention)
        )
    assert (ours - theirs).float().norm() < 0.02 * theirs.float().norm()


def test_pytorchs_settings_are_never_changed(card, pytorch, monkeypatch):
    for name in [name for name in dir(torch._C) if name.startswith("_set_sdp_")]:
        monkeypatch.setattr(torch._C, name, lambda _: pytest.fail("a setting of the whole process was changed"))
    pytorch(*large())
    assert card.calls == 1
