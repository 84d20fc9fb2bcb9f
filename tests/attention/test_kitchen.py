"""The drop-in for comfy-kitchen."""

import weakref

import pytest
import torch
from judge import assert_attends, noise

import keel_attention as kitchen

pytestmark = pytest.mark.oldest_torch


def test_availability():
    assert kitchen.int8_attention_is_available() is (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (7, 5)
    )
    assert kitchen.int8_attention_is_available(torch.device("cpu")) is False


@pytest.mark.parametrize("function", [kitchen.int8_attention, kitchen.prequantize_int8_attention])
def test_error_types(function):
    q, k, v = noise()
    with pytest.raises(TypeError, match="is_causal"):
        function(None, None, None, is_causal="yes")
    with pytest.raises(ValueError, match="batch, heads"):
        function(q[0], k, v)
    with pytest.raises(TypeError, match="must all be"):
        function(q, k.float(), v)
    with pytest.raises(ValueError, match="CUDA device"):
        function(q, k, v)


def test_the_second_step_takes_only_the_first_steps_result():
    with pytest.raises(TypeError, match="prequantize_int8_attention"):
        kitchen.int8_attention_from_prequantized(object())


@pytest.mark.parametrize(
    ("dim", "dtype", "row_stride"),
    [(128, torch.bfloat16, 128), (40, torch.float16, 64), (72, torch.bfloat16, 128), (72, torch.float32, 72)],
)
def test_the_result_has_comfy_kitchens_strides_and_dtype(device, dim, dtype, row_stride, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("keel_attention.integrations.kitchen._check", lambda *_: None)  # It refuses the CPU.
    q, k, v = noise(batch=2, heads=3, queries=20, keys=300, dim=dim, dtype=dtype, device=device)
    with torch.autocast(device):
        out = kitchen.int8_attention(q, k, v)
    assert out.stride() == (60 * row_stride, 20 * row_stride, row_stride, 1)
    assert_attends(out, q, k, v)


def no_room(*_, **__):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize(
    ("queries", "keys", "mask_rows", "room", "packs"),
    [
        (2048, 200, 1, True, True),
        (2048, 200, 1, False, False),
        (2048, 200, 2048, True, False),
        (8, 20_000, 1, True, False),
    ],
    ids=["packed", "no room to pack", "a mask for each query", "split keys"],
)
def test_two_steps_free_the_inputs_and_give_the_same_bits(device, monkeypatch, queries, keys, mask_rows, room, packs):
    if device == "cpu":
        monkeypatch.setattr("keel_attention.integrations.kitchen._check", lambda *_: None)
    if not room:
        monkeypatch.setattr("keel_attention.integrations.kitchen.pack", no_room)
    heads = 4 if queries > keys else 1
    q, k, v = noise(heads=heads, key_heads=(heads + 1) // 2, queries=queries, keys=keys, dim=72, device=device)
    options = {"scale": 0.1, "attn_mask": torch.rand(mask_rows, keys, device=device) < 0.8}
    expected = kitchen.int8_attention(q, k, v, **options)
    assert_attends(expected, q, k, v, options["attn_mask"], 0.1)
    with torch.autocast(device, torch.float16), kitchen.audit() as calls:
        quantized = kitchen.prequantize_int8_attention(q, k, v, **options)
        assert len(calls) == (0 if packs else 1)
        inputs = [weakref.ref(x.zero_().untyped_storage()) for x in (q, k, v, options["attn_mask"])]
        del q, k, v, options
        assert [x() for x in inputs] == [None] * 4
        kitchen.int8_attention_from_prequantized(quantized).zero_()
        out = kitchen.int8_attention_from_prequantized(quantized)
    assert torch.equal(out, expected) and out.stride() == expected.stride()
