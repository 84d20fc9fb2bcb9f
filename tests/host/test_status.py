"""The attention node's text: live, in the console and the queue, and with estimates that agree with the truth."""

import logging
import re
import time
from types import SimpleNamespace

import pytest
import torch
from comfy_server import node
from hosting import call, evaluate, prompt, sample


def render(model, forward, evaluations=1):
    with prompt():
        return sample(model, lambda: [evaluate(model, lambda _options: forward()) for _ in range(evaluations)])


def percent(text, after):
    return float(re.search(rf"{after} ([\d.]+)%", text)[1]) / 100


def test_the_text_is_live_and_ends_in_the_console_and_the_queue_entry(plugin, patch, qkv, shown, caplog):
    patched, live = patch(), []
    with caplog.at_level(logging.INFO, logger="keel"):
        render(patched, lambda: (live.append(shown["7"]), call(patched, *qkv, 2)), evaluations=2)
    assert live[0] == "Sampling..."
    assert "100% on dense INT8" in live[1] and "Attention took" in live[1] and live[1].startswith("Sampling...")
    assert shown["7"].startswith("Attention ran 100% on dense INT8. That ") and "Sampling..." not in shown["7"]
    assert all(line in caplog.text for line in shown["7"].splitlines())
    (entry,) = plugin.nodes.ui.status_text.server().prompt_queue.currently_running.values()
    assert entry[3]["keel_status"] == {"7": shown["7"]}


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_run_that_ends_early_keeps_its_error_and_says_what_had_run(comfy, patch, qkv, shown, cancelled):
    patched, error = patch(), comfy.model_management.InterruptProcessingException if cancelled else ZeroDivisionError

    def forward():
        call(patched, *qkv, 2)
        raise error

    with pytest.raises(error):
        render(patched, forward)
    ending = "was cancelled" if cancelled else "ended in an error"
    assert shown["7"] == f"Sampling {ending}.\n\nAttention ran 100% on dense INT8."


@pytest.fixture
def samplers(node_classes):
    """A prompt of samplers with these seeds, whose guider gets its model from the node `through`."""
    node_classes["KeelModelAttentionBackend"] = SimpleNamespace(RETURN_TYPES=("MODEL",))
    node_classes["Guider"] = SimpleNamespace(RETURN_TYPES=("GUIDER",))

    def begin(through="7", **seeds):
        keel = {"7": node("KeelModelAttentionBackend"), "8": node("KeelModelAttentionBackend", model=["7", 0])}
        nodes = {name: node("KSampler", seed=seed, guider=["guider", 0]) for name, seed in seeds.items()}
        return prompt(keel | nodes | {"guider": node("Guider", model=[through, 0])})

    return begin


def sample_as(sampler_id, model, qkv, **options):
    from comfy_execution.utils import CurrentNodeContext

    with CurrentNodeContext("prompt", sampler_id):
        sample(model, lambda: call(model, *qkv, 2, **options))


def test_the_text_covers_each_sampler_of_the_prompt_and_none_of_an_earlier_one(patch, samplers, qkv, shown):
    patched = patch()
    with samplers(base=1, tiles=2):
        sample_as("base", patched, qkv)
        for _tile in range(3):
            sample_as("tiles", patched, qkv, low_precision_attention=False)
    base, tiles = shown["7"].split("KSampler #tiles, last of 3 runs:")
    assert base.startswith("KSampler #base:\n\nAttention ran 100% on dense INT8.") and "100% on PyTorch" in tiles
    with samplers(base=3):
        sample_as("base", patched, qkv)
    assert shown["7"].startswith("Attention ran 100% on dense INT8.") and "on PyTorch" not in shown["7"]


def test_the_text_survives_a_cached_prompt_but_not_another_workflow_or_new_settings(patch, samplers, qkv, shown):
    patched = patch()
    with samplers(base=1):
        sample_as("base", patched, qkv)
    text = shown["7"]
    same = {"base": 1}
    for graph in (same, same, {"base": 2}, {"other": 1}, same | {"through": "8"}):
        with samplers(**graph):
            pass
        assert shown["7"].startswith("Nothing was sampled") and shown["7"].endswith(text) == (graph == same)
    with samplers(base=1):
        patch("keel precise")
    assert text not in shown["7"]


def test_a_node_shows_nothing_of_another_nodes_calls(plugin, patch, model, qkv, shown):
    second = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]()
    (other,), patched, wide = second.patch(model, "keel int8", node_id="8"), patch(), qkv[0].repeat(1, 1, 3)
    with prompt():
        sample(other, lambda: call(other, wide, wide, wide, 1))
        sample(patched, lambda: call(patched, *qkv, 2))
    assert "head sizes over 256" in shown["8"] and "PyTorch" not in shown["7"]


def test_a_node_that_no_sampler_used_says_so(plugin, shown):
    with prompt():
        pass
    assert shown["7"].startswith("Nothing was sampled")


@pytest.mark.parametrize("attention", ["keel int8", "keel precise"])
@pytest.mark.parametrize(
    ("heads", "key_heads", "options"),
    [
        (2, 2, {}),
        (16, 4, {"enable_gqa": True, "scale": 0.3}),
        (12, 12, {"mask": torch.rand(1, 12, 1, 300, generator=torch.Generator().manual_seed(0)) < 0.5}),
        (2, 2, {"mask": (torch.arange(300) < 100)[None, None], "skip_output_reshape": True}),
    ],
)
def test_the_estimated_error_is_the_real_one(patch, model, shown, attention, heads, key_heads, options):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(1, 300, count * 64, generator=generator) for count in (heads, key_heads, key_heads)]
    patched, exact = patch(attention), call(model, *inputs, heads, **options)
    first, sampled = render(patched, lambda: call(patched, *inputs, heads, **options), evaluations=2)
    assert torch.equal(first, sampled) and "on PyTorch" not in shown["7"]
    real = float((first - exact).norm() / exact.norm())
    assert percent(shown["7"], "erred by") == pytest.approx(real, rel=0.15)


@pytest.fixture
def clock(plugin, monkeypatch):
    """Time passes only when a test says so, and in attention: 1 s for each 100,000 scores, or 3 s on PyTorch."""
    import keel_attention

    now, attend = [1.0], keel_attention.attend

    def slow(q, k, v, backend, **options):
        now[0] += q.shape[:3].numel() * k.shape[2] / 1e5 * (3 if backend == "pytorch" else 1)
        return attend(q, k, v, backend=backend, **options)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(keel_attention, "attend", slow)
    return now


@pytest.mark.parametrize("heads_in_a_call", [4, 1])
def test_times_do_not_depend_on_how_the_heads_are_grouped(patch, shown, clock, heads_in_a_call):
    patched, q, k = patch(), torch.randn(1, 3125, heads_in_a_call * 32), torch.randn(1, 8, heads_in_a_call * 32)

    def block():
        clock[0] += 3
        return [call(patched, q, k, k, heads_in_a_call) is None for _ in range(4 // heads_in_a_call)]

    render(patched, block, evaluations=6)
    assert "Attention took about 25% of the 24 s" in shown["7"] and "saved about 12 s" in shown["7"]


def test_samples_cost_under_a_hundredth_of_attention(plugin, patch, shown, clock, monkeypatch):
    import keel_attention

    monkeypatch.setattr(plugin.nodes.attention.sample, "_ROWS_PER_MULTIPROCESSOR", 128)
    patched, q, k = patch(), torch.randn(1, 1000, 16), torch.randn(1, 5, 16)
    with keel_attention.audit() as calls:
        render(patched, lambda: call(patched, q, k, k, 1) is None, evaluations=400)
    assert sum(each.backend == "pytorch" for each in calls) > 2  # The first sample is also a warm-up.
    assert 400 * 0.05 < clock[0] - 1 < 400 * 0.05 * 1.01


@pytest.mark.parametrize("attention", ["keel auto", "pytorch attention"])
def test_calls_that_ran_on_pytorch_get_no_estimate(patch, qkv, shown, attention):
    patched = patch(attention)
    render(patched, lambda: call(patched, *qkv, 2), evaluations=3)
    assert "100% on PyTorch" in shown["7"] and "Attention took" in shown["7"] and "Estimates" not in shown["7"]


@pytest.mark.parametrize("planning", [False, True])
def test_a_sample_that_runs_out_of_memory_costs_only_the_estimate(patch, qkv, shown, monkeypatch, planning):
    monkeypatch.setattr("keel_attention.errors._vetoes", [lambda: planning])

    def no_room(*_arguments, **_options):
        raise torch.OutOfMemoryError("no room")

    patched = patch()
    monkeypatch.setattr(torch.linalg, "vector_norm", no_room)
    render(patched, lambda: call(patched, *qkv, 2), evaluations=3)
    assert "100% on dense INT8" in shown["7"] and "could not be estimated: no room" in shown["7"]


def test_only_heavy_calls_are_explained(patch, qkv, shown):
    patched, (q, k, v) = patch(), qkv

    def block(keys):
        call(patched, q, k, v, 2)
        call(patched, q, k[:, :keys], v[:, :keys], 2, low_precision_attention=False)

    render(patched, lambda: block(22))
    assert shown["7"].startswith("Attention ran 90% on dense INT8 and 10% on PyTorch.") and "stayed" not in shown["7"]
    render(patched, lambda: block(200))
    assert "Calls with 50% of the work stayed on PyTorch: the model asks for full precision." in shown["7"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_on_a_gpu_the_calls_of_an_evaluation_never_wait(patch, model, shown):
    patched = patch()
    q, k, v = torch.randn(3, 1, 8192, 16 * 128, device="cuda", dtype=torch.bfloat16)
    exact = call(model, q, k, v, 16).float()
    real = float((call(patched, q, k, v, 16) - exact).norm() / exact.norm())

    def blocks():
        torch.cuda.set_sync_debug_mode("error")
        try:
            return [call(patched, q, k, v, 16) is None for _ in range(20)]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    render(patched, blocks, evaluations=2)
    assert "100% on dense INT8" in shown["7"] and percent(shown["7"], "erred by") == pytest.approx(real, rel=0.15)
