"""The node's override against ComfyUI's calling convention, with ComfyUI's PyTorch attention as the reference."""

import logging
import re
import weakref

import pytest
import torch
from hosting import call, prompt

pytestmark = pytest.mark.oldest_torch
KEEL_CHOICES = ("keel auto", "keel int8", "keel precise")
INT8_ERROR = 0.02


def error(result, expected):
    assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
    return float((result.float() - expected.float()).norm() / expected.float().norm())


def by_head(tensors):
    return [tensor.unflatten(-1, (-1, 64)).transpose(1, 2) for tensor in tensors]


@pytest.mark.parametrize("attention", KEEL_CHOICES)
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize("skip_output_reshape", [False, True])
@pytest.mark.parametrize("containers", [False, True])
def test_layouts(host, patch, model, qkv, attention, skip_reshape, skip_output_reshape, containers):
    tensors = (qkv[0][:, :70], *qkv[1:])
    tensors = by_head(tensors) if skip_reshape else tensors
    layout = {"skip_reshape": skip_reshape, "skip_output_reshape": skip_output_reshape}
    inputs = [host.AttentionTensorContainer(tensor) for tensor in tensors] if containers else tensors
    assert error(call(patch(attention), *inputs, 2, **layout), call(model, *tensors, 2, **layout)) < INT8_ERROR
    for container in inputs if containers else ():
        with pytest.raises(RuntimeError):
            container.peek()


@pytest.mark.windows
@pytest.mark.parametrize(("attention", "backend"), [("keel int8", "int8"), ("keel precise", "precise")])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_h3_call_runs_the_chosen_arithmetic_and_leaves_its_inputs_alone(patch, attention, backend, dtype):
    import keel_attention

    fused = torch.randn(1, 300, 3, 2, 128).to(dtype)
    before = fused.clone()
    q, k, v = fused.permute(2, 0, 3, 1, 4)
    expected = keel_attention.attention(q, k, v, backend=backend).transpose(1, 2).flatten(2)
    with torch.inference_mode():
        assert torch.equal(call(patch(attention), q, k, v, 2, mask=None, skip_reshape=True), expected)
    assert torch.equal(fused, before)


@pytest.mark.parametrize("shape", [(200, 200), (1, 200), (2, 200, 200), (2, 1, 200), (2, 1, 1, 200), (1, 2, 200, 200)])
@pytest.mark.parametrize("additive", [False, True])
def test_masks_arrive_by_position_or_by_name(patch, model, qkv, shape, additive):
    mask = torch.rand(shape, generator=torch.Generator().manual_seed(1)) < 0.6
    if additive:
        mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min)
    expected = call(model, *qkv, 2, mask)
    assert error(call(patch(), *qkv, 2, mask), expected) < INT8_ERROR
    assert error(call(patch(), *qkv, heads=2, mask=mask), expected) < INT8_ERROR


@pytest.mark.parametrize("scale", [None, 0.05])
def test_scale(patch, model, qkv, scale):
    assert error(call(patch(), *qkv, 2, scale=scale), call(model, *qkv, 2, scale=scale)) < INT8_ERROR


def test_grouped_heads_in_the_flat_layout(patch, model, qkv):
    inputs = (torch.cat(qkv[:2], dim=-1).flip(-1), *qkv[1:], 4)
    assert error(call(patch(), *inputs, enable_gqa=True), call(model, *inputs, enable_gqa=True)) < INT8_ERROR


def test_sd3_passes_values_that_are_already_split_into_heads(patch, model, qkv):
    inputs = (*qkv[:2], qkv[2].unflatten(-1, (2, 64)), 2)
    assert error(call(patch(), *inputs), call(model, *inputs)) < INT8_ERROR


def test_keys_shared_by_the_batch(patch, model, qkv):
    inputs = (*by_head((qkv[0], qkv[1][:1], qkv[2][:1])), 2)
    assert error(call(patch(), *inputs, skip_reshape=True), call(model, *inputs, skip_reshape=True)) < INT8_ERROR


@pytest.mark.parametrize("attention", ["keel int8", "sage attention"])
@pytest.mark.parametrize("options", [{"low_precision_attention": False}, {"attn_precision": torch.float32}])
def test_a_model_can_refuse_quantisation(host, patch, model, qkv, monkeypatch, attention, options):
    monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "sage", lambda q, *_arguments, **_options: q)
    patched, expected = patch(attention), call(model, *qkv, 2)
    assert error(call(patched, *qkv, 2, **options), expected) < 1e-5 < error(call(patched, *qkv, 2), expected)


def test_int8_falls_back_with_one_log_line(patch, model, caplog, monkeypatch):
    monkeypatch.setattr("keel_attention.log.logged", set())  # Other tests have met the same reason.
    inputs = (*torch.randn(3, 1, 40, 2 * 392), 2)
    with caplog.at_level(logging.INFO, logger="keel"):
        results = [call(patch(), *inputs) for _ in range(3)]
    assert all(error(result, call(model, *inputs)) < 1e-5 for result in results)
    assert len([record for record in caplog.records if record.name == "keel"]) == 1


def test_pytorch_choice_is_the_hosts_own_function(host, patch, model, qkv):
    control = patch("pytorch attention", exact_first_steps=1.0)
    assert torch.equal(call(control, *map(host.AttentionTensorContainer, qkv), 2), call(model, *qkv, 2))


def test_only_a_clone_is_patched_and_the_last_node_wins(patch, model, qkv):
    expected = call(model, *qkv, 2)
    quantised = patch()
    assert model.model_options["transformer_options"] == {}
    assert torch.equal(call(patch("pytorch attention", model=quantised), *qkv, 2), expected)
    assert torch.equal(call(quantised.clone(), *qkv, 2), call(patch(), *qkv, 2))
    assert not torch.equal(call(quantised, *qkv, 2), expected)


@pytest.mark.parametrize("attention", ["keel int8", "pytorch attention"])
def test_serves_as_the_dense_path_under_a_sparse_override(host, patch, qkv, attention):
    patched = patch(attention)
    dense = patched.model_options["transformer_options"]["optimized_attention_override"]
    passes = []

    def sparse(host_function, *arguments, **options):
        passes.append(options.pop("_inside_attn_wrapper"))
        return dense(host_function, *arguments, **options)

    result = call(patched, *map(host.AttentionTensorContainer, qkv), 2, extra={"optimized_attention_override": sparse})
    assert torch.equal(result, call(patched, *qkv, 2))
    assert len(passes) == 1


def test_a_host_backend_can_still_free_its_inputs_early(host, patch, monkeypatch):
    def consume(q, k, v, heads, **_options):
        references = [weakref.ref(container.take()) for container in (q, k, v)]
        return [reference() for reference in references]

    backend = host.wrap_attn(lambda *_arguments, **_options: "the plain path")
    backend.container_function = consume
    monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "comfy_kitchen_int8", backend)
    containers = [host.AttentionTensorContainer(torch.zeros(1, 8, 128)) for _ in range(3)]
    assert call(patch("comfy kitchen attention"), *containers, 2) == [None] * 3


@pytest.mark.parametrize("skip_reshape", [False, True])
def test_a_host_backends_call_is_recorded_with_its_shape(patch, qkv, shown, skip_reshape):
    from keel_attention.diagnostics import history

    tensors = (torch.cat(qkv[:2], dim=-1)[:, :70], *qkv[1:])
    tensors = by_head(tensors) if skip_reshape else tensors
    with prompt():
        call(patch("pytorch attention"), *tensors, 4, enable_gqa=True, skip_reshape=skip_reshape)
    (event,) = (event for event in history.flight()["events"] if event["type"] == "attention")
    assert re.findall(r"\d+", event["text"]) == ["2", "4", "2", "70", "200", "64"]


def test_keel_is_in_the_hosts_registry(plugin, host, model, qkv):
    assert error(host.get_attention_function("keel")(*qkv, 2), call(model, *qkv, 2)) < INT8_ERROR


@pytest.mark.windows
def test_cancel_reaches_a_long_call(comfy, patch):
    patched = patch()
    q = torch.randn(1, 1, 1, 64).expand(1, 64, 20_000, 64)
    comfy.model_management.interrupt_current_processing(True)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        call(patched, q, q, q, 64, skip_reshape=True)


def test_a_compiled_model_gives_the_same_result(host, patch, qkv):
    patched = patch()
    compiled = torch.compile(lambda q, k, v: call(patched, q, k, v, 2) + 1, backend="eager")
    assert torch.equal(compiled(*qkv), call(patched, *qkv, 2) + 1)
