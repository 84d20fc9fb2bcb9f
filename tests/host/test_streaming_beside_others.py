"""Other nodes' patches keep their effect."""

import sys

import pytest
import torch
from hosting import prompt
from video_models import distance, evaluate, h3, ltx, normal, wan

ATTENTION = "pytorch attention"


def by_position(out):
    """An effect that a patch could not have on chunks of rows."""
    return out + normal(*out.shape[-2:])


def object_patch(path):
    def add(model):
        original = model.model.diffusion_model.get_submodule(path).forward
        model.add_object_patch(f"diffusion_model.{path}.forward", lambda *a, **k: by_position(original(*a, **k)))

    return add


def forward_hook(path):
    def add(model):
        module = model.model.diffusion_model.get_submodule(path)
        module.register_forward_hook(lambda _module, _arguments, out: by_position(out))

    return add


def block_patch(model):
    """As a cache or a ControlNet would, it reads the block's input after the block has run."""

    def patch(arguments, extra):
        out = extra["original_block"](arguments)["img"]
        return {"img": by_position(out) + arguments["img"]}

    model.set_model_patch_replace(patch, "dit", "double_block", 0)


def own_attention(model):
    """As the current host's sparse node does."""

    def patch(arguments, extra):
        return extra["original_block"](arguments | {"attention": lambda h, **_options: by_position(h)})

    if "attention" not in type(model.model.blocks()[0]).forward.__code__.co_varnames:
        pytest.skip("this ComfyUI's blocks take no attention")
    model.set_model_patch_replace(patch, "dit", "double_block", 0)


def option_patch(name):
    def add(model):
        model.model_options["transformer_options"]["patches"] = {name: [lambda given: by_position(given["x"])]}

    return add


@pytest.mark.parametrize(
    ("family", "add", "whole"),
    [
        (h3, block_patch, None),
        (h3, own_attention, "attention"),
        (h3, object_patch("blocks.0"), "block"),
        (h3, object_patch("blocks.0.attn"), "attention"),
        (h3, object_patch("blocks.0.attn.qkv_proj"), "attention"),
        (h3, object_patch("blocks.0.norm1"), "block"),
        (h3, forward_hook("blocks.0"), None),
        (h3, forward_hook("blocks.0.attn"), "attention"),
        (h3, object_patch("blocks.0.mlp"), "feed-forward"),
        (h3, object_patch("final_layer.video_out"), "final layer"),
        (h3, object_patch("video_patch_proj"), "embedding"),
        (h3, forward_hook("blocks.0.attn.out_proj"), "attention"),
        (h3, forward_hook("blocks.0.mlp.fc1"), "feed-forward"),
        (wan, block_patch, None),
        (wan, option_patch("attn1_patch"), "attention"),
        (wan, option_patch("attn2_patch"), "block"),
        (wan, object_patch("blocks.0.self_attn"), "attention"),
        (wan, object_patch("blocks.0.cross_attn"), "cross-attention"),
        (wan, forward_hook("blocks.0.ffn.0"), "feed-forward"),
        (ltx, object_patch("transformer_blocks.0.attn1"), "attention"),
        (ltx, object_patch("transformer_blocks.0.ff"), "feed-forward"),
        (ltx, object_patch("transformer_blocks.0.video_to_audio_attn"), "block"),
        (ltx, forward_hook("proj_out"), "output"),
    ],
)
def test_a_patch_keeps_its_effect_in_either_order(patch, shown, family, add, whole):
    model = family(blocks=1, frames=5)
    plain = evaluate(patch(ATTENTION, model, low_memory="off"))
    add(model)
    expected = evaluate(patch(ATTENTION, model, low_memory="off"))
    assert distance(plain, expected) > 1e-3
    later = patch(ATTENTION, family(blocks=1, frames=5), low_memory="on")
    add(later)
    for streamed in (patch(ATTENTION, model, low_memory="on"), later):
        assert distance(evaluate(streamed), expected) < 1e-5
        assert f"The {whole} is left whole, as another node" in shown["7"] if whole else "left whole" not in shown["7"]


@pytest.mark.parametrize("family", [h3, wan])
def test_a_function_in_the_place_of_optimized_attention_gets_what_the_layer_gives(patch, host, monkeypatch, family):
    model, calls = family(blocks=1), {"off": [], "on": []}
    out = {}
    for mode, seen in calls.items():

        def swapped_in(q, *others, seen=seen, **options):
            tensor = q.peek() if hasattr(q, "peek") else q
            seen.append((type(q), tensor.ndim, tensor.shape[-2], sorted(options)))
            return 2 * host.attention_pytorch(q, *others, **options)

        monkeypatch.setattr(
            sys.modules[type(model.model.diffusion_model).__module__], "optimized_attention", swapped_in
        )
        out[mode] = evaluate(patch(ATTENTION, model, low_memory=mode))
    assert distance(out["on"], out["off"]) < 1e-5
    assert calls["on"][:2] == 2 * calls["off"][:1]


def test_a_checkpoints_own_sparse_attention_is_called_by_groups_of_heads(patch, host, shown):
    if not hasattr(host, "ComfyAttention"):
        pytest.skip("this ComfyUI's checkpoints name no attention")
    model, groups = h3(blocks=1), []

    @host.wrap_attn
    def banded(q, k, v, heads, mask=None, **options):
        groups.append(heads)
        rows = torch.arange(q.shape[2])
        return host.attention_pytorch(q, k, v, heads, (rows[:, None] - rows).abs() < 32, **options)

    vars(model.model.blocks()[0].attn.comfy_attention).update(method="comfy_kitchen_sol", function=banded)
    with prompt():
        whole, streamed = (evaluate(patch("keel auto", model, low_memory=mode)) for mode in ("off", "on"))
    assert distance(streamed, whole) < 1e-5
    assert groups[0] == 4 == sum(groups[1:]) and len(groups) > 2
    assert "left whole" not in shown["7"]


def test_a_plugin_that_replaces_the_hosts_class_method_is_obeyed(patch, shown, monkeypatch):
    model = h3(blocks=1)
    kind = type(model.model.diffusion_model.blocks[0].attn)
    earlier = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *arguments, **options: earlier(*arguments, **options))
    evaluate(patch(ATTENTION, model, low_memory="on"))
    assert "The attention is left whole, as another node" in shown["7"]


@pytest.mark.parametrize("family", [h3, ltx, wan])
def test_nothing_stays_on_the_shared_model_even_after_cancel(patch, comfy, family):
    def cancel(*_arguments, **_options):
        raise comfy.model_management.InterruptProcessingException

    def attributes():
        return [{name: id(value) for name, value in vars(module).items()} for module in model.model.modules()]

    model = family(blocks=1)
    before, random_state = attributes(), torch.get_rng_state()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        evaluate(patch(ATTENTION, model, low_memory="on"), {"optimized_attention_override": cancel})
    assert attributes() == before
    assert torch.equal(torch.get_rng_state(), random_state)
