"""The drop-in for comfy-kitchen."""

import weakref

import pytest
import torch
from judge import assert_attends, noise

import keel_attention as kitchen


def test_availability():
    assert kitchen.int8_attention_is_available() is (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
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


@pytest.mark.gpu
def test_two_steps_free_the_inputs_and_give_the_same_bits():
    q, k, v = noise(heads=4, key_heads=2, dim=72, device="cuda")
    keep = torch.rand(700, device="cuda") < 0.5
    expected = kitchen.int8_attention(q, k, v, attn_mask=keep)
    assert_attends(expected, q, k, v, keep)
    quantized = kitchen.prequantize_int8_attention(q, k, v, attn_mask=keep)
    inputs = [weakref.ref(x) for x in (q, k, v)]
    del q, k, v
    assert [x() for x in inputs] == [None] * 3
    kitchen.int8_attention_from_prequantized(quantized).zero_()
    assert torch.equal(kitchen.int8_attention_from_prequantized(quantized), expected)
