"""FastH3 gets the attention that it was trained for, whole and streamed, and the node says when it does not."""

import itertools
import math
from collections import defaultdict
from fractions import Fraction
from types import SimpleNamespace

import hosting
import pytest
import torch
import video_models
from test_streaming import add_bypass_lora
from video_models import distance, normal

import keel_attention

# The lengths of the prefix's segments, and the video's grid.
LAYOUTS = [((70, 35, 35, 20), (6, 5, 7)), ((64,), (1, 9, 18)), ((3, 0), (2, 3, 3)), ((5,), (17, 2, 26))]


def tile_lists(prefix, grid):
    """The rows of each tile, and how many tiles the prefix has."""
    starts = [0, *itertools.accumulate(prefix)]
    runs = [range(row, min(row + 64, stop)) for at, stop in itertools.pairwise(starts) for row in range(at, stop, 64)]
    boxes = defaultdict(list)
    for row, place in enumerate(itertools.product(*map(range, grid)), starts[-1]):
        boxes[tuple(index // 4 for index in place)].append(row)
    return [*map(list, runs), *boxes.values()], len(runs)


def stated(q, k, v, gate, prefix, grid, keep, kept=None, as_core=False):
    """The rule in float64 on [rows, heads, dim]. Gives the output, and the tiles' scores and mask."""
    tiles, first = tile_lists(prefix, grid)
    q, k, v, gate = (x.double().transpose(0, 1) for x in (q, k, v, gate))
    mean_q, mean_k, mean_v = (torch.stack([x[:, rows].mean(1) for rows in tiles], 1) for x in (q, k, v))
    scores, count = mean_q @ mean_k.mT / math.sqrt(128), len(tiles) - first
    if kept is None:
        best = min(count - 1, max(1, round(keep * count))) if as_core else math.ceil(Fraction(str(keep)) * count)
        kept = torch.ones_like(scores, dtype=torch.bool)
        kept[:, first:, first:] = scores[:, first:, first:].argsort(descending=True).argsort() < best
        if as_core:
            kept |= torch.ones_like(kept[0]).triu(-1).tril(1)
    out = torch.empty_like(q)
    for head, (tile, rows) in itertools.product(range(len(q)), enumerate(tiles)):
        keys = [row for other, is_kept in zip(tiles, kept[head, tile], strict=True) if is_kept for row in other]
        fine = (q[head, rows] @ k[head, keys].T / math.sqrt(128)).softmax(1) @ v[head, keys]
        out[head, rows] = fine + gate[head, rows] * (scores[head, tile].softmax(0) @ mean_v[head])
    return out.transpose(0, 1), scores, kept


def operands(prefix, grid):
    return (normal(4, sum(prefix) + math.prod(grid), 2, 128) + normal(4, 1, 2, 128, seed=1) / 2).unbind()


@pytest.mark.parametrize(("prefix", "grid"), LAYOUTS)
@pytest.mark.parametrize(("keep", "backend", "bound"), [(0.2, "int8", 0.03), (0.2, "pytorch", 1e-5), (1, "auto", 1e-5)])
def test_the_selection_and_the_output_under_it(plugin, monkeypatch, prefix, grid, keep, backend, bound):
    vsa, given, masks = plugin.nodes.models.h3.vsa, operands(prefix, grid), []
    monkeypatch.setattr(vsa, "_QUERY_TILES", 7)

    def attend(q, k, v, live, mask):
        masks.append(mask.keep[0])
        return keel_attention.attend(q, k, v, attn_mask=live, sparse=mask, backend=backend)

    *runs, video = itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate([*prefix, math.prod(grid)])]))
    tiles = vsa.tiles_of(runs, video, grid, torch.device("cpu"))
    found = vsa.attention(*given[:3], given[3].clone(), tiles, keep, attend)
    kept, (_, scores, expected) = torch.cat(masks), stated(*given, prefix, grid, keep)
    assert kept[:, : tiles.prefix].all() and kept[..., : tiles.prefix].all()
    assert kept.sum(2).equal(expected.sum(2))
    assert ((scores * kept).sum(2) - (scores * expected).sum(2)).abs().max() < 1e-5  # Only a near tie may differ.
    assert distance(found, stated(*given, prefix, grid, keep, kept)[0]) < bound


@pytest.mark.parametrize(("prefix", "grid"), LAYOUTS[:2])
def test_the_statement_is_comfy_kitchens_but_for_its_count_and_its_neighbours(prefix, grid):
    eager = pytest.importorskip("comfy_kitchen.backends.eager.sol_attn")
    given, (tiles, first) = operands(prefix, grid), tile_lists(prefix, grid)
    slots = torch.tensor([rows + [-1] * (64 - len(rows)) for rows in tiles])
    live, slots = slots >= 0, slots.flatten()
    q, k, v, gate = (x[slots][None] * live.view(-1, 1, 1) for x in given)
    options = {"sink_blocks": [0, first], "sink_q": [0, first], "block_len": live.sum(1).int()}
    out = eager.sol_attn(q, k, v, topk_ratio=0.3, tail=False, coarse_gate=gate, **options)[0]
    assert distance(out[slots >= 0], stated(*given, prefix, grid, 0.3, as_core=True)[0][slots[slots >= 0]]) < 1e-5


@pytest.fixture
def fasth3(comfy):
    def make(**sizes):
        model = video_models.h3(gate_compress=True, **sizes)
        if getattr(model.model.blocks()[0].attn, "to_gate_compress", None) is None:
            pytest.skip("this ComfyUI has no gate")
        return model

    return make


def network_output(model, options):
    return model.diffusion_model(model.latent, model.timestep, model.text, transformer_options=options)[0].float()


def render(patched, extra=None):
    def sampler(options):
        return hosting.evaluate(patched, lambda given: network_output(patched.model, given), options | (extra or {}))

    return video_models.sample(patched, sampler, patched.model.latent[0].shape)


def as_trained(model, keep, prefix=(12, 20)):
    """The host's own network, with the statement for its attention."""
    gates, video = [], model.model.latent[0]

    def attention(_function, q, k, v, *_arguments, **_options):
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        out, _, _ = stated(q, k, v, gates.pop().view(q.shape), prefix, (video.shape[2], 8, 8), keep)
        return out.flatten(1).to(q.dtype)[None]

    def make_gate(layer, arguments):
        gates.append(layer.to_gate_compress(arguments[0]))

    hooks = [block.attn.register_forward_pre_hook(make_gate) for block in model.model.blocks()]
    with torch.inference_mode():
        out = network_output(model.model, {"optimized_attention_override": attention})
    for hook in hooks:
        hook.remove()
    return out


@pytest.mark.parametrize("low_memory", ["off", "on"])
@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({"attention": "keel auto"}, "assumes the 8-step V2"),
        ({"attention": "keel precise", "trained_sparse_keep": 0.1}, "10% of the video's tiles"),
        ({"exact_blocks": "0-1", "sparse_tolerance": 0.1}, "sparse_tolerance has no effect on FastH3"),
    ],
)
def test_the_node_runs_the_rule(fasth3, patch, shown, low_memory, inputs, said):
    model = fasth3()
    found = render(patch(model=model, low_memory=low_memory, **inputs))
    assert distance(found, as_trained(model, inputs.get("trained_sparse_keep", 0.2))) < 1e-5
    assert said in shown["7"] and "100% on sparse PyTorch" in shown["7"]
    assert ("blocks are streamed" in shown["7"]) == (low_memory == "on")
    assert not any(text in shown["7"] for text in ("left whole", "own estimate", "dropped", "erred"))
    assert not any(module._forward_pre_hooks for module in model.model.modules())


@pytest.mark.parametrize("low_memory", ["off", "on"])
def test_the_keyframes_share_their_tiles(fasth3, patch, low_memory):
    def with_two_keyframes(arguments, extra):
        """In place of the text's last ten rows."""
        options = arguments["transformer_options"]
        layout = vars(options["minimax_h3_layout"])
        segments = [(0, 2, "text"), (2, 7, "cond"), (7, 12, "cond"), *layout["segments"][1:]]
        options["minimax_h3_layout"] = SimpleNamespace(**layout | {"segments": segments})
        return extra["original_block"](arguments)

    model, blocks = fasth3(blocks=1), {"dit": {("double_block", 0): with_two_keyframes}}
    found = render(patch("keel precise", model, low_memory=low_memory), {"patches_replace": blocks})
    assert distance(found, as_trained(model, 0.2, prefix=(2, 10, 20))) < 1e-5


def test_the_text_names_the_backend_that_ran(fasth3, patch, shown):
    model = fasth3(blocks=1)
    with keel_attention.audit() as calls:
        assert distance(render(patch(model=model)), as_trained(model, 0.2)) < 0.02
    (backend,) = {call.backend for call in calls}
    assert {"int8": "100% on sparse INT8", "pytorch": "100% on sparse PyTorch"}[backend] in shown["7"]
    assert "erred" not in shown["7"]


@pytest.mark.parametrize(
    ("weights", "adapter", "hooked"),
    [
        ("int8_tensorwise", None, None),
        (None, "LoKr", None),
        (None, None, "norm2"),
        (None, None, "attn.to_gate_compress"),
    ],
)
def test_a_streamed_gate_may_be_quantised_adapted_or_patched(fasth3, patch, shown, weights, adapter, hooked):
    model = fasth3(weights=weights, blocks=1)
    (block,) = model.model.blocks()
    add_bypass_lora(block.attn.to_gate_compress, 1, adapter)
    if hooked:
        block.get_submodule(hooked).register_forward_hook(lambda *_: None)
    whole, streamed = (render(patch("keel auto", model, low_memory=mode)) for mode in ("off", "on"))
    assert distance(streamed, whole) < 1e-5 and "100% on sparse" in shown["7"]
    assert ("gate cannot be cut" in shown["7"]) == bool(adapter) and ("left whole" in shown["7"]) == bool(hooked)


@pytest.mark.parametrize(
    "inputs", [{"attention": "keel auto", "trained_sparse_keep": 0}, {"attention": "pytorch attention"}]
)
def test_the_gate_is_not_dropped_in_silence(fasth3, patch, shown, inputs):
    model = fasth3(blocks=1)
    assert (
        distance(render(patch(model=model, **inputs)).flatten(), video_models.evaluate(model, outputs=slice(1))) < 1e-5
    )
    assert "gate is being dropped" in shown["7"]


@pytest.mark.parametrize("low_memory", ["off", "on"])
def test_nor_when_another_node_takes_the_attention(fasth3, patch, shown, low_memory):
    later = {"optimized_attention_override": lambda function, *arguments, **options: function(*arguments, **options)}
    render(patch(model=fasth3(blocks=1), low_memory=low_memory), later)
    assert "gate is being dropped" in shown["7"] and "runs its trained" not in shown["7"]


def test_cores_sparse_node_keeps_the_model(fasth3, patch, shown, asked):
    patched = patch("keel auto", fasth3(blocks=1))
    patched.add_callback_with_key("on_prepare_state", "block_sparse_attention", lambda *_: None)
    render(patched)
    assert not asked and "FastH3" not in shown["7"]


def test_no_comparison_is_made_with_dense_attention(fasth3, plugin):
    assert "FastH3" in plugin.nodes.compare.obstacles.find(fasth3(blocks=1), {}, {})


@pytest.mark.parametrize("heads", [3, 5, 8])
def test_a_group_of_heads_takes_no_more_than_streaming_allows_it(plugin, heads):
    vsa, (q, k, v, gate) = plugin.nodes.models.h3.vsa, torch.zeros(4, 50 + 8 * 15 * 27, heads, 128).bfloat16()
    tiles = vsa.tiles_of([range(50)], range(50, len(q)), (8, 15, 27), q.device)
    with video_models.PeakMemory() as memory:
        vsa.attention(q, k, v, gate, tiles, 0.2, lambda q, *_others: torch.zeros_like(q))
    assert gate.nbytes < memory.peak <= vsa.WORKING_COPIES * gate.nbytes


def test_a_keep_past_1_is_refused(patch):
    with pytest.raises(ValueError, match="trained_sparse_keep must be a share"):
        patch(trained_sparse_keep=20)
