"""The attention node's choices and its text, and the prompts that it has recorded."""

import logging

import pytest
from comfy_server import ROOT
from hosting import call, prompt, sample


def test_choices(plugin, host, monkeypatch):
    monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "sage", host.attention_pytorch)
    labels, options = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"].INPUT_TYPES()["required"]["attention"]
    assert labels[:5] == ["keel auto", "keel int8", "keel precise", "pytorch attention", "comfy kitchen attention"]
    assert "sage attention" in labels and "keel attention" not in labels
    assert options["default"] == "keel auto"


def test_an_unknown_choice_is_refused_by_name(patch):
    with pytest.raises(ValueError, match=r"attention must be one of 'keel auto'.* not 'fast'"):
        patch("fast")


def test_saved_workflows_keep_their_widget_values(plugin):
    inputs = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"].INPUT_TYPES()
    released = ["model", "attention", "safe_mode", "exact_first_steps", "exact_blocks"]
    assert [*inputs["required"], *inputs["optional"]] == [
        *released,
        "sparse_tolerance",
        "dense_first_steps",
        "low_memory",
        "sparse_references",
        "trained_sparse_keep",
    ]


def test_the_node_is_found_by_what_it_does_and_shows_only_its_common_inputs(plugin):
    node = plugin.NODE_CLASS_MAPPINGS["KeelModelAttentionBackend"]
    assert {"sparse", "sage", "int8", "vram"} <= set(" ".join(node.SEARCH_ALIASES).split())
    optional = {name: options for name, (_, options) in node.INPUT_TYPES()["optional"].items()}
    assert [name for name in optional if not optional[name].get("advanced")] == ["sparse_tolerance", "low_memory"]
    assert optional["sparse_tolerance"]["display_name"] == "sparse_tolerance (0.05 = 5%)"


@pytest.mark.parametrize("name", ["exact_first_steps", "sparse_tolerance", "dense_first_steps"])
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_a_share_that_the_browser_cut_to_its_limit_is_pointed_out(patch, shown, name, share):
    sample(patch(**{"sparse_tolerance": 0.05, name: share}))
    assert (f"{name} is 1, which means 100%" in shown["7"]) == (share == 1)


def test_a_missing_backend_gives_way_to_pytorch_and_says_so(host, patch, model, qkv, shown, monkeypatch):
    monkeypatch.delitem(host.REGISTERED_ATTENTION_FUNCTIONS, "comfy_kitchen_int8", raising=False)
    patched = patch("comfy kitchen attention")
    assert sample(patched, lambda: call(patched, *qkv, 2)).equal(call(model, *qkv, 2))
    assert "comfy kitchen attention is not available" in shown["7"]


def test_every_sampling_run_counts_its_own_calls(patch, qkv, shown):
    patched = patch()
    for allowed, ran in (
        ([True, False, True, True], "75% on dense INT8 and 25% on PyTorch"),
        ([True], "100% on dense INT8"),
    ):
        with prompt():
            sample(patched, lambda: [call(patched, *qkv, 2, low_precision_attention=its) for its in allowed])  # noqa: B023
        assert shown["7"].startswith(f"Attention ran {ran}.")


def test_every_render_shows_why_calls_fell_back(patch, qkv, shown):
    patched = patch()
    wide = qkv[0].repeat(1, 1, 3)
    for _render in range(2):
        with prompt():
            assert shown["7"] == ""
            sample(patched, lambda: call(patched, wide, wide, wide, 1))
        assert "head sizes over 256" in shown["7"] and "100% on PyTorch" in shown["7"]


@pytest.mark.parametrize(("attention", "warns"), [("keel int8", True), ("pytorch attention", False)])
def test_safe_mode_off_warns(patch, shown, attention, warns):
    sample(patch(attention, safe_mode=False))
    assert ("safe_mode is off" in shown["7"]) == warns


def test_only_the_last_of_two_nodes_wraps_sampling(patch, shown):
    sample(patch(model=patch(safe_mode=False)))
    assert "safe_mode is off" not in shown["7"]


def test_the_record_starts_before_the_node_runs_and_only_for_prompts_that_hold_it(patch, qkv, shown):
    from keel_attention.diagnostics import history

    handlers = list(logging.getLogger().handlers)
    with prompt() as start_node:
        start_node("6")
        logging.error("src/model-vbar.c:%d:ERROR:VRAM Allocation failed (non OOM)", 130)
        call(patch("pytorch attention"), *qkv, 2)
    with prompt({"1": "LoadImage", "2": "KeelAttentionDiagnostics"}) as start_node:
        start_node("1")
    events = [event for event in history.flight()["events"] if event["type"] != "end"]
    assert [event["type"] for event in events] == ["node", "aimdo", "attention"]
    assert "CLIPTextEncode #6" in events[0]["text"]
    assert logging.getLogger().handlers == handlers


@pytest.mark.parametrize("own_task", [True, False])
def test_every_prompt_clears_its_marker_and_comfyuis_own_run_with_no_cache_provider(plugin, shown, own_task):
    from comfy_execution.cache_provider import _get_cache_providers

    from keel_attention import safety

    for _prompt in range(2):
        with prompt(own_task=own_task):
            assert any(safety.home().glob("markers/*.json"))
            assert len(_get_cache_providers()) == (0 if own_task else 1)
        assert not any(safety.home().glob("markers/*.json"))


def test_every_node_has_tooltips_and_a_help_page_that_names_its_inputs(plugin):
    assert plugin.NODE_DISPLAY_NAME_MAPPINGS.keys() == plugin.NODE_CLASS_MAPPINGS.keys()
    for node_id, node in plugin.NODE_CLASS_MAPPINGS.items():
        page = (ROOT / plugin.WEB_DIRECTORY / "docs" / f"{node_id}.md").read_text(encoding="utf-8")
        inputs = node.INPUT_TYPES()
        for name, (_type, options) in (inputs["required"] | inputs.get("optional", {})).items():
            assert options["tooltip"] and f"`{name}`" in page
        assert node.DESCRIPTION and len(node.OUTPUT_TOOLTIPS) == len(node.RETURN_TYPES)
