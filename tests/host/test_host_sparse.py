"""ComfyUI's own sparse attention beside Keel, on stand-ins: 0.33 has neither kind, and the real ones need a GPU."""

from types import SimpleNamespace

import pytest
import torch
from hosting import evaluate, new_model, prompt, sample

OVERRIDE = "optimized_attention_override"
MARK = 7.0  # What the stand-ins give in place of attention.


def sparse_kernel(q, *_arguments, **_options):
    return torch.full_like(q, MARK)


@pytest.fixture
def lose_card(plugin, monkeypatch):
    def lose():
        monkeypatch.setattr(plugin.nodes.attention.adapter, "gpu_of", lambda _tensor: 0)
        monkeypatch.setattr("keel_attention.safety.safe_mode_reason", lambda _device: "the card was lost")

    return lose


def ran_sparse(model, forward):
    with prompt():
        outputs = sample(model, lambda: evaluate(model, forward))
    return [output is not None and bool((output == MARK).all()) for output in outputs]


class Layer(torch.nn.Module):
    """As in the current host, the layer holds its checkpoint's choice, and an override is not told of it."""

    def __init__(self, host, method):
        super().__init__()

        def wrapper(*arguments, preferred_attention, **options):  # For a host that is older than the argument.
            return host.attention_pytorch(*arguments, **options)

        self.attend = host.attention_pytorch if hasattr(host, "ComfyAttention") else wrapper
        self.comfy_attention = torch.nn.Module()
        vars(self.comfy_attention).update(method=method, function=method and host.wrap_attn(sparse_kernel))

    def forward(self, qkv, options):
        return self.attend(*qkv, 2, preferred_attention=self.comfy_attention, transformer_options=options)


@pytest.fixture
def run_checkpoint(host, patch, qkv, shown):
    layers = torch.nn.ModuleList(Layer(host, its) for its in ("comfy_kitchen_sol", None, "comfy_kitchen_int8"))

    def run(attention="keel int8", through=lambda layer: layer, **inputs):
        def forward(options):
            assert not any(its._forward_hooks or its._forward_pre_hooks or "forward" in vars(its) for its in layers)
            return [through(layer)(qkv, options | {"block_index": index}) for index, layer in enumerate(layers)]

        return ran_sparse(patch(attention, model=new_model(module=layers), **inputs), forward)

    return run


@pytest.mark.parametrize(
    "through",
    [lambda layer: layer, lambda layer: layer.forward, lambda layer: torch.compile(layer.forward, backend="eager")],
    ids=["whole", "streamed", "compiled"],
)
def test_a_checkpoints_sparse_layers_keep_their_pattern_and_are_recorded(run_checkpoint, shown, through):
    from keel_attention import safety

    assert run_checkpoint(through=through) == [True, False, False]
    assert "67% on dense INT8 and 33% on the checkpoint's sparse attention" in shown["7"]
    assert safety.usage()["calls"] == {"the checkpoint's sparse attention": 1, "int8": 2}


@pytest.mark.parametrize("inputs", [{"exact_blocks": "0"}, {"attention": "pytorch attention"}])
def test_a_checkpoint_that_is_made_dense_says_so(run_checkpoint, shown, inputs):
    assert not any(run_checkpoint(**inputs))
    assert "its layers are dense" in shown["7"] and "on the checkpoint" not in shown["7"]


@pytest.mark.parametrize("safe_mode", [True, False])
def test_safe_mode_holds_a_checkpoint_back(run_checkpoint, lose_card, shown, safe_mode):
    lose_card()
    assert run_checkpoint(safe_mode=safe_mode)[0] != safe_mode
    assert ("stayed on PyTorch: safe mode" in shown["7"]) == safe_mode


def of_sparse_node(function):
    function.__module__ = "/ComfyUI/comfy_extras/nodes_sparse_attention"
    return function


def add_sparse_node(model):
    """Core's node has three ways in. It takes the calls that are marked as long, and keeps its override on top."""
    from comfy.patcher_extension import CallbacksMP

    installed = []

    def go_on_top(_model, _timestep, model_options):
        options = model_options["transformer_options"]
        if (below := options.get(OVERRIDE)) not in installed:

            @of_sparse_node
            def override(function, *arguments, **named):
                long = named["transformer_options"].get("long")
                return sparse_kernel(*arguments) if long else below(function, *arguments, **named)

            installed.append(override)
            options[OVERRIDE] = override

    def block_patch(arguments, extra):
        return extra["original_block"](arguments | {"attention": of_sparse_node(lambda x: sparse_kernel(x))})

    model = model.clone()
    go_on_top(model, None, model.model_options)
    model.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention", go_on_top)
    model.set_model_patch_replace(block_patch, "dit", "double_block", 0)
    chunked = of_sparse_node(lambda chunks, _heads: chunks and sparse_kernel(chunks[0]))
    model.model_options["transformer_options"]["chunked_attention_override"] = chunked
    return model


@pytest.fixture(params=["keel first", "keel last"])
def run_with_node(request, host, patch, model, qkv, shown):
    model.model.diffusion_model = SimpleNamespace(blocks=[SimpleNamespace(attn=SimpleNamespace(heads=2, head_dim=64))])

    def forward(options):
        def attend(**marks):
            return host.attention_pytorch(*qkv, 2, transformer_options=options | marks)

        def block(arguments):
            return arguments["attention"](arguments["img"]) if "attention" in arguments else attend()

        chunked = options.get("chunked_attention_override", lambda *_arguments: None)
        patched_block = options["patches_replace"]["dit"]["double_block", 0]
        by_block = patched_block({"img": qkv[0][0]}, {"original_block": block})
        return [attend(long=True), by_block, chunked(qkv, 2), chunked(None, 2), attend()]

    def run(**inputs):
        first = request.param == "keel first"
        return ran_sparse(
            add_sparse_node(patch(**inputs)) if first else patch(model=add_sparse_node(model), **inputs), forward
        )

    return run


def test_the_sparse_nodes_calls_keep_their_pattern_and_are_recorded(run_with_node, shown):
    assert run_with_node() == [True, True, True, False, False]
    assert "71% on ComfyUI's sparse node and 29% on dense INT8" in shown["7"]
    assert "later in the chain" not in shown["7"]


def test_keel_adds_no_sparsity_to_what_comfyuis_leaves_dense(run_with_node, run_checkpoint, shown):
    import keel_attention

    for run in (run_with_node, run_checkpoint):
        with keel_attention.audit() as calls:
            assert run(sparse_tolerance=0.1)[0]
        assert {call.reason for call in calls} == {None}  # Calls this short would give one, had they asked.
        assert "sparse_tolerance has no effect" in shown["7"]


@pytest.mark.parametrize("safe_mode", [True, False])
def test_safe_mode_holds_the_sparse_node_back(run_with_node, lose_card, shown, safe_mode):
    lose_card()
    assert run_with_node(safe_mode=safe_mode)[:3] == [not safe_mode] * 3
    assert ("Safe mode held back" in shown["7"]) == safe_mode
