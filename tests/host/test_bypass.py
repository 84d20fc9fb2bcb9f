"""Sampling that Keel does not see is named on the node, with its likely cause, and in the record."""

import copy
from types import SimpleNamespace

import pytest
from comfy_server import node
from hosting import call, evaluate, prompt, sample

OVERRIDE = "optimized_attention_override"


@pytest.fixture
def unobserved(plugin):
    from keel_attention import safety

    return lambda: safety.usage()["unobserved"]


@pytest.fixture
def render(host, qkv, unobserved):
    """Gives what the record knew when the first evaluation began."""

    def run(model, passes_options=True):
        def forward(options):
            known = unobserved()
            host.attention_pytorch(*qkv, 2, transformer_options=options if passes_options else {})
            return known

        with prompt():
            return sample(model, lambda: evaluate(model, forward))

    return run


def of_kjnodes(function):
    function.__module__ = r"C:\Users\Ann\ComfyUI\custom_nodes\ComfyUI-KJNodes.nodes.model_optimization_nodes"
    return function


@pytest.mark.parametrize("copied", [lambda model: model.clone(), copy.deepcopy])
def test_a_run_that_keel_saw_raises_no_doubt(patch, render, shown, unobserved, copied):
    render(copied(patch()))
    assert shown["7"].startswith("Attention ran 100% on dense INT8.") and unobserved() == []


def test_a_later_attention_node(host, patch, render, shown):
    patched = patch().clone()
    patched.set_model_optimized_attention(host.attention_pytorch)
    assert "later in the chain" in render(patched)[0]
    assert shown["7"].startswith("Keel was bypassed") and shown["7"].count("\n") == 0


def test_a_later_plugin_that_passes_calls_on_is_named_but_is_no_bypass(patch, render, shown):
    patched = patch()
    options = patched.model_options["transformer_options"]
    keels = options[OVERRIDE]
    options[OVERRIDE] = of_kjnodes(lambda *arguments, **named: keels(*arguments, **named))
    assert render(patched)
    assert "100% on dense INT8" in shown["7"] and "a node of ComfyUI-KJNodes, later" in shown["7"]
    assert "bypassed" not in shown["7"] and "Ann" not in shown["7"]


@pytest.mark.parametrize("some_calls_arrive", [False, True])
def test_replaced_attention_layers(patch, model, render, shown, some_calls_arrive):
    model.add_object_patch("diffusion_model.blocks.0.self_attn.forward", of_kjnodes(lambda x: x))
    assert render(patch(), passes_options=some_calls_arrive)
    assert "ComfyUI-KJNodes has replaced this model's attention layers" in shown["7"]
    assert ("bypassed" in shown["7"]) != some_calls_arrive


def test_a_compiled_models_cache(patch, render, shown):
    patched = patch()
    patched.model_options["torch_compile_kwargs"] = {}
    assert render(patched, passes_options=False)
    assert "compiled before Keel joined" in shown["7"]


def test_a_model_that_never_uses_the_override_is_reported_after_its_first_evaluation(patch, shown, unobserved):
    patched = patch()
    with prompt():
        known = sample(patched, lambda: (evaluate(patched, lambda _options: None), unobserved(), shown["7"]))
    assert "does not let nodes choose" in known[1][0] and "does not let nodes choose" in known[2]


def test_a_cache_that_skips_later_evaluations_is_no_bypass(patch, qkv, shown, unobserved):
    patched = patch()
    forwards = [lambda _options: call(patched, *qkv, 2), lambda _options: None]
    with prompt():
        sample(patched, lambda: [evaluate(patched, forward) for forward in forwards])
    assert "bypassed" not in shown["7"] and unobserved() == []


def test_an_int8_default_backend_is_never_cleared(host, patch, render, monkeypatch):
    monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "sage", host.optimized_attention)
    assert "default attention is sage" in render(patch("pytorch attention"))[0]


GRAPH = {
    "1": node("Loader"),
    "7": node("KeelModelAttentionBackend", model=["1", 0]),
    "8": node("Guider", model=["7", 0]),
    "first": node("KSampler", guider=["8", 0]),
    "second": node("KSampler", model=["1", 0], latent=["first", 0]),
    "wrapper": node("WanVideoSampler"),
    "upscale": node("LatentUpsampler", latent=["first", 0]),
}


@pytest.mark.parametrize(
    ("node_id", "through_keel", "cause"),
    [
        ("first", True, None),
        ("upscale", False, None),
        ("first", False, "KSampler #first has a sampler of its own"),
        ("second", False, "KSampler #second does not pass through Keel's node"),
        ("wrapper", False, "WanVideoSampler #wrapper"),
    ],
)
def test_a_sampler_that_keel_has_no_part_in(patch, qkv, shown, unobserved, node_classes, node_id, through_keel, cause):
    from comfy_execution.progress import get_progress_state

    outputs = {"Loader": "MODEL", "KeelModelAttentionBackend": "MODEL", "Guider": "GUIDER"}
    for its in GRAPH.values():
        node_classes[its["class_type"]] = SimpleNamespace(RETURN_TYPES=(outputs.get(its["class_type"], "LATENT"),))
    patched = patch()
    with prompt(GRAPH) as start_node:
        start_node(node_id)
        assert bool(unobserved()) == (node_id in ("second", "wrapper"))
        if through_keel:
            sample(patched, lambda: call(patched, *qkv, 2))
        get_progress_state().update_progress(node_id, 1, 20)
        sample(patched, lambda: call(patched, *qkv, 2))  # A later run does not wipe the alert.
    assert (cause in shown["7"] and cause in unobserved()[0]) if cause else ("bypassed" not in shown["7"])
