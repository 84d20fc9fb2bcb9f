"""A streamed block computes what the whole one does, in less memory."""

import os
from collections import Counter

import pytest
import torch
import video_models
from hosting import prompt
from video_models import distance, evaluate, h3, ltx, normal, wan

FAMILIES = pytest.mark.parametrize("family", [h3, ltx, wan])
FORMATS = pytest.mark.parametrize("weights", [None, *video_models.QUANTISING])
stand_in_only = pytest.mark.skipif("COMFYUI_PATH" in os.environ, reason="the stand-in plays the current host")


@pytest.fixture
def both(patch, shown):
    """Evaluates a model whole and streamed, and gives the distance."""

    def run(model, attention="pytorch attention", node=None, **inputs):
        whole, streamed = (
            evaluate(patch(attention, model, low_memory=mode, **(node or {})), **inputs) for mode in ("off", "on")
        )
        assert "blocks are streamed" in shown["7"] and "left whole" not in shown["7"]
        assert "own estimate" not in shown["7"] or "variant" in shown["7"]
        return distance(streamed, whole)

    return run


def lora(outputs, inputs, seed, kind=None):
    from comfy.weight_adapter.lora import LoRAAdapter

    up, down = normal(outputs, 4, seed=seed) / 4, normal(4, inputs, seed=seed) / 16
    return (type(kind, (LoRAAdapter,), {}) if kind else LoRAAdapter)(set(), (up, down, None, None, None, None))


def add_bypass_lora(layer, seed, kind=None):
    from comfy.weight_adapter.bypass import BypassForwardHook

    BypassForwardHook(layer, lora(layer.out_features, layer.in_features, seed, kind)).inject()


@FAMILIES
@FORMATS
def test_each_weight_format_agrees_in_float32(both, shown, family, weights):
    assert both(family(weights=weights, blocks=1)) < 1e-5
    assert "cannot be cut" not in shown["7"]


@FAMILIES
@FORMATS
def test_an_offloaded_weight_with_a_lora_is_fetched_and_merged_once_a_block(patch, family, weights):
    model, merges = family(weights=weights, blocks=1), Counter()
    for layer in model.model.matrices():
        layer.weight_function = [lambda weight, layer=layer: merges.update([layer]) or weight * 1.25]
    whole = evaluate(patch("pytorch attention", model, low_memory="off"))
    once = merges.copy()
    merges.clear()
    assert distance(evaluate(patch("pytorch attention", model, low_memory="on")), whole) < 1e-5
    assert merges == once and set(once.values()) == {1}


@stand_in_only
@FAMILIES
@FORMATS
def test_a_paged_weight_outlives_the_buffer_that_it_came_in(both, family, weights):
    model = family(weights=weights, blocks=1)
    for layer in model.model.matrices():
        layer._v = object()
    assert both(model) < 1e-5


@FAMILIES
@pytest.mark.parametrize("weights", [None, "float8_e4m3fn"])
def test_two_bypass_loras_are_cut_with_their_layer(both, patch, shown, family, weights):
    model = family(weights=weights, blocks=1)
    without = evaluate(patch("pytorch attention", model, low_memory="on"))
    for seed, layer in enumerate(2 * model.model.matrices()):
        add_bypass_lora(layer, seed)
    assert both(model) < 1e-5
    assert "cannot be cut" not in shown["7"]
    assert distance(evaluate(patch("pytorch attention", model, low_memory="on")), without) > 0.01


def test_bypass_loras_on_slices_of_a_layer_are_cut_with_it(both, patch, shown):
    from comfy.weight_adapter.bypass import BypassForwardHook

    if not hasattr(BypassForwardHook, "add"):
        pytest.skip("this ComfyUI's bypass LoRAs cover whole layers")
    model = h3(blocks=1)
    without = evaluate(patch("pytorch attention", model, low_memory="on"))
    hook = BypassForwardHook(model.model.blocks()[0].attn.qkv_proj, lora(512, 64, 1), 1.0, (0, 1024, 512))
    hook.add(lora(512, 64, 2), 1.0, (0, 0, 512))
    hook.add(lora(1536, 64, 3))
    hook.inject()
    assert both(model) < 1e-5
    assert "cannot be cut" not in shown["7"]
    assert distance(evaluate(patch("pytorch attention", model, low_memory="on")), without) > 0.01


@FAMILIES
def test_a_layer_that_cannot_be_cut_is_still_streamed_and_named(both, shown, family):
    model = family(blocks=1)
    for seed, layer in enumerate(model.model.matrices()):
        add_bypass_lora(layer, seed, kind="LoKrAdapter")
    assert both(model) < 1e-5
    assert "cannot be cut by heads, as it has a bypass adapter of the kind LoKrAdapter" in shown["7"]


def test_a_gguf_layer_is_dequantised_once_by_its_own_cast(both, comfy):
    class Packed(comfy.ops.manual_cast.Linear):
        def is_ggml_quantized(self):
            return self.weight.ndim == 1

        def cast_bias_weight(self, _input):
            casts.update([self])
            return self.weight.view(self.out_features, -1), self.bias

        def forward(self, x):
            unpacked = self.is_ggml_quantized()
            return torch.nn.functional.linear(x, *self.cast_bias_weight(x)) if unpacked else super().forward(x)

    model, casts = h3(blocks=1), Counter()
    for layer in model.model.matrices():
        layer.__class__, layer.weight.data = Packed, layer.weight.data.flatten()
    assert both(model) < 1e-5
    assert set(casts.values()) == {2}  # Once whole, and once streamed.


@FAMILIES
@pytest.mark.parametrize("lora", [False, True])
def test_bf16_is_no_further_from_float32_than_the_whole_block(patch, family, lora):
    def run(dtype, mode):
        model = family(dtype, frames=12, blocks=1)
        for seed, layer in enumerate(model.model.matrices() if lora else ()):
            add_bypass_lora(layer, seed)
        return evaluate(patch("pytorch attention", model, low_memory=mode))

    exact = run(torch.float32, "off")
    assert 0 < distance(run(torch.bfloat16, "on"), exact) < 1.1 * distance(run(torch.bfloat16, "off"), exact)


@pytest.mark.oldest_torch
def test_the_fused_norm_keeps_a_small_gain(patch):
    """The weights make up for it, so a gain that was rounded against 1 would show."""

    def run(dtype, mode):
        model = h3(dtype, frames=12, blocks=1)
        block = model.model.diffusion_model.blocks[0]
        block.norm1.weight /= 64
        block.attn.qkv_proj.weight *= 64
        for tensor in block.adaln_proj.linear.parameters():
            tensor.unflatten(0, (3, 6, -1))[:, 0] /= 64
        return evaluate(patch("pytorch attention", model, low_memory=mode))

    exact = run(torch.float32, "off")
    assert distance(run(torch.bfloat16, "on"), exact) < 1.1 * distance(run(torch.bfloat16, "off"), exact)


def test_float16_holds_a_value_that_fits_float16(patch):
    model = h3(torch.float16, frames=12, blocks=1)
    attention = model.model.blocks()[0].attn
    attention.qkv_proj.weight[-1] *= 256
    attention.out_proj.weight[:, -1] /= 256
    whole, streamed = (evaluate(patch("pytorch attention", model, low_memory=mode)) for mode in ("off", "on"))
    assert distance(streamed, whole) < 0.01


@pytest.mark.parametrize("variant", [{"pdd_steps": 3}, {"pdd_sigmas": [1, 0.5, 0], "pdd_steps": 2, "frames": 1}])
def test_stacked_heads_and_the_image_model(both, variant):
    from comfy.ldm.minimax import model

    if not hasattr(model, "MiniMaxH3ImageModel"):
        pytest.skip("this ComfyUI has neither")
    assert both(h3(**variant), step={"sample_sigmas": torch.tensor([1, 0.7, 0])}) < 1e-5


@stand_in_only
@pytest.mark.parametrize("current", [False, True])
def test_the_blocks_of_0_33_and_of_the_current_host_both_stream(both, current):
    assert both(h3(current=current)) < 1e-5


@stand_in_only
def test_each_row_keeps_its_own_timestep_under_a_denoise_mask(both):
    assert both(h3(frames=12), denoise_mask=normal(12 * 64) > 0) < 1e-5


@pytest.mark.oldest_torch
def test_wan_with_a_timestep_for_each_frame_and_a_batch(both):
    model = wan(batch=2)
    model.model.timestep = 500 + 100 * normal(2, 7)
    assert both(model) < 1e-5


@pytest.mark.parametrize(("frames", "batch", "newer"), [(2, 2, False), (12, 1, True)])
def test_ltx_with_a_guide_agrees_in_audio_and_video(both, frames, batch, newer):
    model = ltx(
        frames=frames, batch=batch, blocks=1, guide=True, apply_gated_attention=newer, cross_attention_adaln=newer
    )
    assert both(model) < 1e-5
    assert both(model, outputs=slice(1, 2)) < 1e-5


@pytest.mark.parametrize("step", [{"run_vx": False}, {"run_ax": False}, {"stg_self_attn_blocks": (1,)}])
def test_ltx_obeys_the_options_of_its_guiders(both, step):
    assert both(ltx(frames=3, guide=True), step=step) < 1e-5


def test_ltx_under_an_inpainting_mask(both, comfyui_path):
    model, mask = ltx(), (normal(1, 1, 5, 8, 8) > 0).float()
    model.model.timestep, model.model.inputs = (mask.view(1, -1, 1), torch.ones(1)), {"denoise_mask": mask}
    assert both(model) < 1e-5


def test_wan_with_an_image_and_with_vace(both, comfyui_path):
    assert both(wan(model_type="i2v", blocks=1), clip_fea=normal(1, 5, 1280)) < 1e-5
    vace = wan(kind="VaceWanModel", vace_layers=2, vace_in_dim=16)
    assert both(vace, vace_context=normal(1, 1, 16, 7, 16, 16), vace_strength=[1.0]) < 1e-5


@pytest.mark.parametrize("attention", ["keel int8", "keel precise"])
def test_keels_kernels_give_the_same_by_groups_of_heads(both, shown, attention):
    with prompt():
        assert both(h3(frames=2, blocks=1), attention) < 1e-5
    assert f"100% on {attention.replace('keel int8', 'dense INT8')}" in shown["7"]


@pytest.mark.parametrize("family", [h3, wan])
def test_exact_blocks_and_steps_reach_every_group(patch, shown, family):
    model, sigmas = family(frames=2), torch.tensor([1.0, 0.5, 0.0])
    exact = evaluate(patch("pytorch attention", model, low_memory="off"))
    assert distance(evaluate(patch("keel int8", model, low_memory="on", exact_blocks="0-1")), exact) < 1e-5
    early = patch("keel int8", model, low_memory="on", exact_first_steps=0.5)
    assert distance(evaluate(early, {"sigmas": sigmas[:1], "sample_sigmas": sigmas}), exact) < 1e-5
    assert distance(evaluate(early, {"sigmas": sigmas[1:2], "sample_sigmas": sigmas}), exact) > 1e-4


def test_streaming_needs_no_native_module(both, shown, monkeypatch):
    from keel_attention import errors, native

    def missing():
        raise errors.NativeUnavailable("It is not built.")

    monkeypatch.setattr(native, "load", missing)
    assert both(h3(frames=5, blocks=1), "keel auto") < 1e-5
    assert "It is not built." in shown["7"]


@pytest.mark.oldest_torch
def test_results_that_wait_in_system_memory_come_back(both, plugin, monkeypatch):
    streaming, parked = plugin.nodes.streaming, []
    park = streaming.parking.Parking.park
    monkeypatch.setattr(streaming.parking.Parking, "park", lambda *given: parked.append(given[1]) or park(*given))
    assert both(h3(heads=8)) < 1e-5
    assert len(set(parked)) > 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_parking_keeps_in_step_with_a_busy_gpu(plugin):
    parking = plugin.nodes.streaming.parking.Parking()
    chunks = [slice(start, start + 4096) for start in range(0, 65_536, 4096)]
    for block in range(3):
        expected = torch.randn(65_536, 1024, device="cuda")
        torch.cuda._sleep(20_000_000)
        parked = parking.park(0, expected + block)
        torch.full_like(expected, torch.nan)  # It would take the memory of a result that was let go too early.
        parking.settle()
        assert torch.cat([rows + 0 for (rows,) in parking.chunks([parked], chunks, expected)]).equal(expected + block)
    parking.close()


@pytest.mark.parametrize(
    ("family", "sizes"),
    [(h3, {"width": 768, "heads": 8}), (wan, {"heads": 5}), (ltx, {"heads": 8}), (ltx, {"heads": 8, "guide": True})],
)
def test_the_peak_is_under_60_percent_of_the_whole_blocks(plugin, patch, monkeypatch, family, sizes):
    """With the widths in their real proportions, and none of the room that a long clip makes small."""
    model, peaks = family(frames=27, blocks=1, **sizes), {}
    monkeypatch.setattr(plugin.nodes.streaming.heads.Heads, "room", lambda part, results: int(part.share * results))
    monkeypatch.setattr(plugin.nodes.streaming.pieces, "_TILE_ROWS", 16)
    monkeypatch.setattr(plugin.nodes.streaming.trial, "why_not", lambda *_, **__: None)  # It runs on the CPU alone.

    def no_attention(_host_function, q, *_others, skip_reshape=False, **_options):
        return q.new_zeros(len(q), q.shape[2], q.shape[1] * q.shape[3]) if skip_reshape else torch.zeros_like(q)

    for mode in ("off", "on"):
        with video_models.PeakMemory() as peaks[mode]:
            evaluate(patch("keel auto", model, low_memory=mode), {"optimized_attention_override": no_attention})
    assert peaks["on"].peak < 0.6 * peaks["off"].peak


@pytest.mark.parametrize(("rows", "frame_rows"), [(5, 1), (5, 5), (30_226, 1), (63_240, 2040), (9000, 8160), (700, 64)])
@pytest.mark.parametrize("room", [-1, 3000, 10**9])
def test_chunks_cover_every_row_and_keep_to_frames(plugin, rows, frame_rows, room):
    chunks = plugin.nodes.streaming.pieces.row_chunks(rows, 1, room, frame_rows)
    assert len(chunks) > 1 and [row for chunk in chunks for row in range(rows)[chunk]] == list(range(rows))
    for chunk in chunks:
        assert chunk.stop - chunk.start <= max(room, 256)
        within_one = chunk.start // frame_rows == (chunk.stop - 1) // frame_rows
        assert within_one or (chunk.start % frame_rows == 0 and (chunk.stop % frame_rows == 0 or chunk.stop == rows))


@pytest.mark.parametrize("rows", [300, 30_226, 109_216, 140_000, 332_736, 1_000_000])
@pytest.mark.parametrize("keel_attention", [True, False])
@pytest.mark.parametrize("copies", [4, 7])
def test_groups_cover_every_head_within_28_kb_a_row(plugin, rows, keel_attention, copies):
    pieces, head_bytes = plugin.nodes.streaming.pieces, rows * 128 * 2
    room = plugin.nodes.streaming.h3.FAMILY.block.attention.room(56 * head_bytes)
    groups = pieces.head_groups(pieces.HeadCosts(56, head_bytes, copies, 0, keel_attention), room)
    assert [head for group in groups for head in group.heads] == list(range(56))
    kept = 0
    for group in groups:
        working = copies * len(group.heads) * head_bytes
        assert rows * (2 * 5376 + 5500) + kept + working + head_bytes <= 28_000 * rows + 500_000_000
        kept += 0 if group.parked else len(group.heads) * head_bytes
    if copies == 4:
        assert sum(len(group.heads) for group in groups if group.parked) <= (0 if rows < 31_000 else 36)


@pytest.mark.oldest_torch
def test_a_deferred_output_is_the_layers_own_whatever_is_done_with_it(plugin):
    layer, rows = torch.nn.Linear(4, 6).requires_grad_(False), normal(600, 4)
    streaming, expected = plugin.nodes.streaming, layer(rows)
    call = streaming.calls.Call.of(layer, "forward", layer.forward, (rows,), {})
    deferred = streaming.rows.DeferredRows("embedding", "").run(None, layer, call)
    for use in (
        lambda x: x.to(torch.bfloat16)[3:590],
        lambda x: x.to(torch.bfloat16).to(torch.float32)[:],
        lambda x: x[5],
        lambda x: x[7:7],
        lambda x: x[::3],
        lambda x: x.view(2, -1, x.shape[-1]),
        lambda x: torch.cat([x, x + 1]),
    ):
        torch.testing.assert_close(use(deferred), use(expected))
    assert deferred.shape == expected.shape
