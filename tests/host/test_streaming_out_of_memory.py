"""Running out of memory neither takes ComfyUI down nor loses the render."""

import gc
import sys
import threading
import weakref
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import video_models
from comfy_server import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from video_models import distance, evaluate, h3, ltx, wan

ATTENTION = "pytorch attention"


def cuda_error():
    return torch.AcceleratorError("CUDA error: out of memory")


@pytest.fixture(autouse=True)
def no_earlier_failures(plugin, monkeypatch):
    monkeypatch.setattr(plugin.nodes.streaming.rescue, "_failures", {})


@pytest.fixture
def compiling(comfy, monkeypatch):
    plan = SimpleNamespace(_comfy_active=False, physical_bytes=8_000_000_000)
    monkeypatch.setattr("comfy.model_prefetch.MALLOC_GRAPHS", {threading.get_ident(): plan}, raising=False)


def starve(monkeypatch, layer, error, until=()):
    forward = type(layer).forward

    def full(module, *arguments, **options):
        if module is layer and not until:
            raise error()
        return forward(module, *arguments, **options)

    monkeypatch.setattr(type(layer), "forward", full)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, cuda_error])
@pytest.mark.parametrize(
    ("family", "layer"),
    [
        (h3, "attn.qkv_proj"),
        (h3, "attn.out_proj"),
        (h3, "mlp.fc2"),
        (wan, "self_attn.v"),
        (wan, "ffn.2"),
        (ltx, "ff.net.2"),
    ],
)
def test_a_piece_that_runs_out_of_memory_is_tried_again_after_emptying_the_allocator(
    comfy, patch, monkeypatch, family, layer, error
):
    model, emptied = family(blocks=1), []
    streamed = patch(ATTENTION, model, low_memory="on")
    expected = evaluate(streamed)
    starve(monkeypatch, model.model.blocks()[0].get_submodule(layer), error, until=emptied)
    monkeypatch.setattr(comfy.model_management, "soft_empty_cache", lambda: emptied.append(True))
    assert distance(evaluate(streamed), expected) == 0
    assert emptied == [True]


def test_a_piece_is_not_tried_again_if_the_host_was_fetching_a_weight(comfy, patch, monkeypatch):
    model, emptied = h3(blocks=1), []

    def cast_bias_weight():
        raise torch.OutOfMemoryError

    starve(monkeypatch, model.model.diffusion_model.final_layer.video_out, cast_bias_weight, until=emptied)
    monkeypatch.setattr(comfy.model_management, "soft_empty_cache", lambda: emptied.append(True))
    with pytest.raises(torch.OutOfMemoryError):
        evaluate(patch(ATTENTION, model, low_memory="on"))


class Allocator(TorchDispatchMode):
    """Refuses one allocation of a step. It knows the tensors that Keel's own code has made, as the compiler would."""

    LEAST_PLANNED = 4096

    def __init__(self, refused):
        super().__init__()
        self.count, self.refused, self.alive, self.at_refusal = 0, refused, set(), None

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        out = operator(*arguments, **(options or {}))
        given = {id(x.untyped_storage()) for x in tree_leaves((arguments, options)) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, torch.Tensor)):
            if id(storage) not in given and storage.nbytes() >= self.LEAST_PLANNED:
                self.count += 1
                if self.count == self.refused:
                    self.at_refusal = set(self.alive)
                    raise torch.OutOfMemoryError
                if is_called_by_keel():
                    self.alive.add(self.count)
                    weakref.finalize(storage, self.alive.discard, self.count)
        return out


def is_called_by_keel():
    frame = sys._getframe(2)
    while frame.f_globals["__name__"].startswith("torch."):
        frame = frame.f_back
    in_keel = frame.f_code.co_filename.startswith((str(ROOT / "nodes"), str(ROOT / "keel_attention")))
    return in_keel and frame.f_code.co_name != "park"  # That takes system memory.


def step_under(allocator, streamed):
    """Gives the error, as ComfyUI holds it while it aborts the plan."""

    def planned(executor, *arguments, **options):
        with allocator:
            return executor(*arguments, **options)

    def sampler(options):
        options["wrappers"]["diffusion_model"]["test"] = [planned]
        model = streamed.model
        model.diffusion_model(model.latent, model.timestep, model.text, transformer_options=options, **model.inputs)

    try:
        video_models.sample(streamed, sampler, tree_leaves(streamed.model.latent)[0].shape)
    except torch.OutOfMemoryError as error:
        return error


@pytest.mark.parametrize(("family", "stride"), [(h3, 2), (wan, 3), (ltx, 5)])
def test_under_the_model_compiler_nothing_is_freed_after_a_refusal(
    plugin, patch, compiling, monkeypatch, family, stride
):
    monkeypatch.setattr(plugin.nodes.streaming.trial, "why_not", lambda *_, **__: None)  # It runs on the CPU alone.
    monkeypatch.setattr(plugin.nodes.streaming.streamer.Streamer, "rehearse", lambda *_: None)
    model = family(blocks=1, frames=2)
    for layer in model.model.matrices():
        layer.weight_function = [lambda weight: weight]  # So that Keel holds a copy.
    streamed = patch(ATTENTION, model, low_memory="on")
    unlimited = Allocator(None)
    assert step_under(unlimited, streamed) is None
    assert unlimited.count > 30
    for refused in range(1, unlimited.count + 1, stride):
        error = step_under(allocator := Allocator(refused), streamed)
        assert error is not None, f"allocation {refused} was tried again"
        assert allocator.at_refusal <= allocator.alive, f"a tensor was freed after allocation {refused}"


@pytest.mark.parametrize("family", [h3, ltx, wan])
def test_no_tensor_of_a_step_waits_for_the_garbage_collector(patch, family):
    streamed = patch(ATTENTION, family(frames=2), low_memory="on")
    gc.disable()
    try:
        step_under(allocator := Allocator(None), streamed)
        assert not allocator.alive
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError,
        cuda_error,
        lambda: RuntimeError("VRAM grow failed: 231211008 bytes"),
        lambda: RuntimeError("Fault failed: 2"),
        lambda: RuntimeError("aimdo memory compile error"),
    ],
)
def test_after_whole_blocks_run_out_of_memory_the_next_run_is_streamed(patch, shown, monkeypatch, error):
    model, raised = h3(blocks=1), error()
    with monkeypatch.context() as full, pytest.raises(RuntimeError, match="Queue the prompt again") as caught:
        starve(full, model.model.blocks()[0].mlp.fc1, lambda: raised)
        evaluate(patch(ATTENTION, model))
    assert caught.value is raised and "Queue the prompt again" in shown["7"]
    evaluate(patch(ATTENTION, model))
    assert "blocks are streamed, as whole blocks ran out of memory in an earlier run" in shown["7"]
    evaluate(patch(ATTENTION, h3(blocks=1, frames=2)))
    assert "streamed" not in shown["7"]


def test_another_error_changes_nothing(patch, shown, monkeypatch):
    model = h3(blocks=1)
    with monkeypatch.context() as broken, suppress(RuntimeError):
        starve(broken, model.model.blocks()[0].mlp.fc1, RuntimeError)
        evaluate(patch(ATTENTION, model))
    evaluate(patch(ATTENTION, model))
    assert "streamed" not in shown["7"] and "again" not in shown["7"]


@pytest.mark.parametrize(("peaks", "text"), [((1, 3), "Measured peak: 10.0 GB"), ((5, 5), None)])
def test_the_peak_counts_the_compilers_memory_and_torchs_counter_is_left_alone(
    plugin, compiling, monkeypatch, peaks, text
):
    readings, notes = iter(peaks), {}
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _device: 1e9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _device: next(readings) * 1e9)
    monkeypatch.delattr(torch.cuda, "reset_peak_memory_stats")
    assert plugin.nodes.streaming.card.measure_peak(None, SimpleNamespace(note=notes.__setitem__), lambda: 7) == 7
    assert notes["peak"].startswith(text) if text else not notes
