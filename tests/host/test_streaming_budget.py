"""When `auto` streams, what ComfyUI's planner is told, and what the user hears before sampling."""

import gc
import re
import weakref
from types import SimpleNamespace

import pytest
import torch
import video_models
from video_models import as_the_hosts

FIFTY_SECONDS = (1, 24, 357, 46, 80)
TEN_SECONDS = (1, 24, 72, 30, 54)
GIB = 1 << 30


@pytest.fixture
def h3(comfy):
    """At full width, without weights."""
    import comfy.ops
    from comfy.ldm.minimax.model import MiniMaxH3Model

    sizes = {"hidden_size": 5376, "num_layers": 1, "num_attention_heads": 56, "ffn_hidden_size": 14336}
    model = video_models.h3(torch.bfloat16, blocks=1)
    with torch.device("meta"):
        model.model.diffusion_model = MiniMaxH3Model(**sizes, time_embed_dim=8, operations=comfy.ops.manual_cast)
    return model


@pytest.fixture
def start(patch, comfy, h3, shown, monkeypatch):
    """Begins a run on a computer of these sizes. Gives what was known and shown when the model would load."""

    def run(shape, card=16, system=64, others=0, model=h3, low_memory="auto", **options):
        sizes = iter([system * GIB, card * GIB])  # Both are the CPU here, so they are told apart by their order.
        monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda _device: next(sizes))
        monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _device: (card - 0.5 - others) * GIB)

        def sampler(options):
            streams = bool(options.get("wrappers", {}).get("diffusion_model"))
            return SimpleNamespace(streams=streams, planned=model.model.memory_required(shape), text=shown["7"])

        return video_models.sample(patch("keel auto", model, low_memory=low_memory), sampler, shape, **options)

    return run


@pytest.mark.parametrize(
    ("shape", "card", "mode", "streams"),
    [
        (TEN_SECONDS, 8, "auto", False),
        (TEN_SECONDS, 5, "auto", True),
        (TEN_SECONDS, 80, "on", True),
        (FIFTY_SECONDS, 16, "auto", True),
        (FIFTY_SECONDS, 32, "auto", True),
        (FIFTY_SECONDS, 48, "auto", False),
        (FIFTY_SECONDS, 8, "off", False),
    ],
)
def test_the_shape_and_the_cards_size_decide(start, h3, shape, card, mode, streams):
    run = start(shape, card, low_memory=mode)
    assert run.streams == streams
    assert (run.planned != h3.model.HOSTS_ESTIMATE) == streams
    assert "fits" not in run.text


def test_auto_streams_when_other_programs_leave_too_little_and_says_so(start):
    assert not start(TEN_SECONDS, card=16, others=5).streams
    run = start((1, 24, 102, 46, 80), card=16, others=5)
    assert run.streams and "as other programs leave only 11.3 GB of the card" in run.text
    assert not start((1, 24, 102, 46, 80), card=16).streams


def test_models_that_comfyui_can_unload_are_not_other_programs(start, h3, comfy, monkeypatch):
    loaded = SimpleNamespace(load_device=h3.load_device, loaded_size=lambda: 5 * GIB, is_dynamic=lambda: False)
    monkeypatch.setattr(comfy.model_management, "loaded_models", lambda: [loaded])
    assert not start((1, 24, 102, 46, 80), card=16, others=5).streams


def test_what_a_failed_prompt_left_behind_is_not_other_programs(start, h3, monkeypatch):
    class Traceback:
        def __init__(self):
            self.frame = self

    gc.disable()
    try:
        left = weakref.ref(Traceback())
        monkeypatch.setattr(type(h3), "get_free_memory", lambda *_: (8.5 if left() else 15.5) * GIB)
        assert not start((1, 24, 102, 46, 80), card=16).streams
    finally:
        gc.enable()


def test_the_model_compiler_adds_nothing_to_the_need_of_a_model_that_it_leaves_alone(start, monkeypatch):
    def planned():
        return start((1, 128, 31, 34, 60), model=video_models.ltx(torch.bfloat16), low_memory="on").planned

    without = planned()
    monkeypatch.setattr("comfy.model_prefetch.malloc_graph_enabled", lambda _device: True, raising=False)
    assert planned() == without


def test_auto_streams_what_would_pass_the_model_compilers_addresses(start, monkeypatch):
    sixty_seconds = (1, 24, 427, 46, 80)
    assert not start(sixty_seconds, card=140).streams
    monkeypatch.setattr("comfy.model_prefetch.malloc_graph_enabled", lambda _device: True, raising=False)
    assert "more addresses than ComfyUI's model compiler has" in start(sixty_seconds, card=140).text
    assert not start((1, 24, 107, 48, 84), card=140).streams


def test_a_later_node_replaces_an_earlier_ones_setting(start, patch, h3):
    assert not start(TEN_SECONDS, model=patch("keel auto", h3, low_memory="on"), low_memory="off").streams


def test_references_count(start):
    references = [{"latent": torch.empty(1, 24, 72, 30, 54, device="meta"), "audio_latent": None}]
    assert start(TEN_SECONDS, 8, conditioning={"minimax_refs": references}).streams


def test_the_planner_is_told_the_streamed_need_for_the_run_only(start, h3):
    assert 9.8e9 < start(FIFTY_SECONDS).planned < 12e9
    assert h3.model.memory_required(FIFTY_SECONDS) == h3.model.HOSTS_ESTIMATE


def with_a_replaced_forward(model, _monkeypatch):
    model.add_object_patch("diffusion_model.blocks.0.mlp.forward", lambda x: x)


def with_a_hook(model, _monkeypatch):
    model.model.blocks()[0].attn.out_proj.register_forward_hook(print)


def with_a_patched_class(model, monkeypatch):
    monkeypatch.setattr(type(model.model.diffusion_model.final_layer), "forward", lambda *_: None)


def with_the_hosts_sparse_node(model, _monkeypatch):
    model.add_callback_with_key("on_prepare_state", "block_sparse_attention", print)


def with_a_final_layer_that_mixes_rows(model, _monkeypatch):
    layer = model.model.diffusion_model.final_layer
    earlier = type(layer).forward
    as_the_hosts(
        layer,
        lambda self, x, t_emb, video_seg, *rest: [out.cumsum(0) for out in earlier(self, x, t_emb, video_seg, *rest)],
    )


def with_a_hook_on_the_block(model, _monkeypatch):
    model.model.blocks()[0].register_forward_pre_hook(print)


def as_a_subclass(model, _monkeypatch):
    network = model.model.diffusion_model
    network.__class__ = type("Relay", (type(network),), {})


@pytest.mark.parametrize(
    ("change", "said", "least_gigabytes"),
    [
        (with_a_replaced_forward, "The feed-forward is left whole", 35),
        (with_a_hook, "The attention is left whole", 25),
        (with_a_patched_class, "The final layer is left whole", 19),
        (with_the_hosts_sparse_node, "The attention is left whole, as another node or plugin runs it", 25),
        (with_a_final_layer_that_mixes_rows, "The final layer is left whole", 19),
        (with_a_hook_on_the_block, "ComfyUI keeps its own estimate, as other nodes or plugins may need more", 9),
        (as_a_subclass, "Keel does not know what this variant of MiniMax H3 (Relay) needs", None),
    ],
)
def test_a_model_that_is_not_fully_known_keeps_the_hosts_estimate_and_is_not_refused(
    start, h3, monkeypatch, change, said, least_gigabytes
):
    change(h3, monkeypatch)
    run = start(FIFTY_SECONDS, card=8)
    assert run.streams and run.planned == h3.model.HOSTS_ESTIMATE and said in run.text
    needs = [float(need) for need in re.findall(r"needs about ([\d.]+) GB", run.text)]
    assert len(set(needs)) == 1 and needs[0] > least_gigabytes if least_gigabytes else not needs


def test_a_render_that_cannot_fit_is_refused_with_the_longest_that_can(start):
    with pytest.raises(
        RuntimeError, match=r"8.6 GB card .* longest clip that fits at 1280x736 has (\d+) frames"
    ) as error:
        start(FIFTY_SECONDS, card=8)
    frames = int(str(error.value).split()[-2])
    latent_frames = (frames - 5) // 17 * 5 + 2
    assert frames % 17 == 5
    assert "Even streamed" not in start((1, 24, latent_frames, 46, 80), card=8).text
    assert "Even streamed" in start((1, 24, latent_frames + 5, 46, 80), card=8).text


def test_a_render_that_another_node_may_split_is_warned_and_not_refused(start):
    assert "Even streamed" in start(FIFTY_SECONDS, card=8, model_function_wrapper=print).text


def test_context_windows_are_judged_by_one_window(start):
    assert not start(FIFTY_SECONDS, card=8, context_handler=SimpleNamespace(dim=2, context_length=22)).streams


def test_frames_that_will_not_fit_system_memory_are_announced(start, plugin, monkeypatch):
    monkeypatch.setattr(plugin.nodes.streaming.rescue, "save_latent", lambda *_: None)
    text = start(FIFTY_SECONDS, system=16).text
    assert "decoded frames will take 13.7 GB" in text and "at 1280x736 has 974 frames" in text
    assert "decoded" not in start(FIFTY_SECONDS, system=32).text


def test_on_says_that_another_model_is_not_streamed_and_auto_is_silent(patch, shown):
    for mode, said in (("auto", False), ("on", True)):
        video_models.hosting.sample(patch("pytorch attention", low_memory=mode))
        assert ("low_memory has no effect" in shown["7"]) == said


def test_a_model_whose_layers_have_other_names_runs_whole_and_says_so(start, h3):
    del h3.model.diffusion_model.blocks[0].mlp
    run = start(FIFTY_SECONDS)
    assert not run.streams and "The blocks are left whole" in run.text


def test_training_is_never_streamed(start, comfy, monkeypatch):
    monkeypatch.setattr(comfy.model_management, "in_training", True)
    assert not start(FIFTY_SECONDS, card=8, low_memory="on").streams
