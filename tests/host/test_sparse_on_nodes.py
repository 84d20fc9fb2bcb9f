"""The node's sparse attention, on the CPU reference."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hosting import call, evaluate, model_of, prompt, sample
from test_exact_parts import SCHEDULE

ROWS, TOLERANCE = 4096, 0.2
SEGMENTS = [(0, 40, "text"), (40, 150, "ref_img"), (150, 170, "ref_audio"), (170, 200, "audio"), (200, ROWS, "video")]
LAYOUT = SimpleNamespace(seq_len=ROWS, segments=SEGMENTS)


@pytest.fixture(scope="module")
def clip():
    """Two heads of 64. In the first, like tokens attend to each other; the second is noise, and does not compress."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, ROWS, 128, generator=generator)
    topics = torch.randn(16, 64, generator=generator)[torch.randint(16, (ROWS,), generator=generator)]
    for tensor in (q, k):
        tensor[..., :64] = topics + 0.3 * tensor[..., :64]
    return q, k, v


@pytest.fixture
def h3(comfy):
    from comfy.ldm.minimax.model import MiniMaxH3Model

    return model_of(MiniMaxH3Model)


def head(clip, index):
    return [tensor[..., 64 * index : 64 * (index + 1)] for tensor in clip]


@pytest.fixture
def render(host, shown):
    """One evaluation with a call for each (q, k, v). Gives the outputs and their audit."""
    import keel_attention

    def run(model, calls, extra=None, **conditions):
        def forward(options):
            with keel_attention.audit() as audited:
                outputs = [
                    host.attention_pytorch(*its, its[0].shape[2] // 64, transformer_options=options) for its in calls
                ]
            return outputs, [each for each in audited if each.backend != "pytorch"]

        with prompt():
            return sample(model, lambda: evaluate(model, forward, extra, **conditions))

    return run


def test_self_attention_is_sparse_within_its_tolerance_and_cross_attention_is_dense(patch, render, clip, shown):
    q, k, v = head(clip, 0)
    (output, _), (own, cross) = render(patch(sparse_tolerance=TOLERANCE), [(q, k, v), (q, k[:, :512], v[:, :512])])
    dense = call(patch(), q, k, v, 1)
    assert own.density < 0.5 and (cross.density, cross.reason) == (1, None)
    assert 0 < (output - dense).norm() / dense.norm() < 1.5 * TOLERANCE
    assert f"a mean density of {own.density:.0%} and error of {own.error:.1%}" in shown["7"]


def test_the_status_weighs_calls_by_their_heads(patch, render, clip, shown):
    _, (one, two) = render(patch(sparse_tolerance=TOLERANCE), [head(clip, 0), clip])
    density, error = map(float, re.search(r"density of (\d+)% and error of ([\d.]+)%", shown["7"]).groups())
    assert two.density > one.density + 0.2
    assert density == pytest.approx(100 * (one.density + 2 * two.density) / 3, abs=0.51)
    assert error == pytest.approx(100 * ((one.error**2 + 2 * two.error**2) / 3) ** 0.5, abs=0.051)


@pytest.mark.parametrize(
    "given",
    [
        {"minimax_payload": {"layout": LAYOUT}},
        {"minimax_payload": {"layout": SimpleNamespace(seq_len=9)}, "extra": {"minimax_h3_layout": LAYOUT}},
    ],
    ids=["0.33", "current"],
)
def test_h3s_text_audio_and_reference_rows_are_exact(patch, h3, render, clip, given):
    import keel_attention

    inputs = head(clip, 0)
    (output,), _ = render(patch(model=h3, sparse_tolerance=TOLERANCE), [inputs], **given)
    sparse = keel_attention.Sparse(tolerance=TOLERANCE, exact_rows=[(0, 200)])
    assert torch.equal(output, keel_attention.attention(*(x[None] for x in inputs), backend="int8", sparse=sparse)[0])


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("lengths", "text"), [((30, 170), (0, 30)), ((170, 30), (170, 200))])
def test_a_joint_models_text_rows_are_exact_in_every_block(host, patch, qkv, shown, asked, lengths, text, compiled):
    def forward(options):
        joined = [torch.cat(tensor.split(lengths, dim=1), dim=1) for tensor in qkv]
        host.attention_pytorch(*joined, 2, transformer_options=options)
        torch.cat([joined[0], joined[0][:, :3]], 1)  # Not for attention.
        host.attention_pytorch(*joined, 2, transformer_options=options)

    patched = patch(sparse_tolerance=TOLERANCE)
    sample(patched, lambda: evaluate(patched, torch.compile(forward, backend="eager") if compiled else forward))
    assert [sparse.exact_rows for sparse in asked] == [(text,)] * 2


def test_h3s_references_may_be_sparse_and_its_keyframes_never(patch, h3, render, qkv, asked):
    kinds = ("text", "cond", "cond_audio", "ref_img", "ref_audio", "ref_img", "audio", "video")
    layout = SimpleNamespace(seq_len=200, segments=[(25 * i, 25 * i + 25, kind) for i, kind in enumerate(kinds)])
    render(patch(model=h3, sparse_tolerance=0.1, sparse_references=True), [qkv], minimax_payload={"layout": layout})
    assert [start // 25 for start, _ in asked[0].exact_rows] == [0, 1, 2, 4, 6]


def test_sparse_references_says_when_it_has_no_effect(patch, h3, shown):
    for inputs, said in (
        ({"model": h3}, True),
        ({"sparse_tolerance": 0.1}, True),
        ({"model": h3, "sparse_tolerance": 0.1}, False),
    ):
        sample(patch(sparse_references=True, **inputs))
        assert ("sparse_references has no effect" in shown["7"]) == said


@pytest.mark.parametrize(
    ("attention", "is_ltx", "quantised"),
    [("keel int8", True, True), ("keel int8", False, False), ("sage attention", True, False)],
)
def test_only_keel_on_ltx_ignores_the_flag_that_is_meant_for_sage(
    host, patch, qkv, monkeypatch, attention, is_ltx, quantised
):
    monkeypatch.setitem(host.REGISTERED_ATTENTION_FUNCTIONS, "sage", lambda q, *_arguments, **_options: q)
    model = model_of(
        type("Network", (torch.nn.Module,), {"__module__": "comfy.ldm.lightricks.model" if is_ltx else "other"})
    )
    patched, exact = patch(attention, model=model), call(model, *qkv, 2)
    assert torch.allclose(call(patched, *qkv, 2, low_precision_attention=False), exact, atol=1e-5) != quantised
    assert torch.allclose(call(patched, *qkv, 2, attn_precision=torch.float32), exact, atol=1e-5)


def test_self_attention_with_fewer_queries_than_keys_is_sparse(patch, render, clip):
    q, k, v = head(clip, 0)
    _, (audited,) = render(
        patch(sparse_tolerance=TOLERANCE), [(q, k.repeat(1, 2, 1)[:, :4200], v.repeat(1, 2, 1)[:, :4200])]
    )
    assert audited.density < 0.5


@pytest.mark.parametrize("payload", [{}, {"layout": SimpleNamespace(seq_len=9)}])
def test_h3_stays_dense_without_a_layout_that_fits(patch, h3, render, qkv, shown, payload):
    _, (audited,) = render(patch(model=h3, sparse_tolerance=TOLERANCE), [qkv], minimax_payload=payload)
    assert audited.reason is None and "stayed on dense INT8: the model's layout" in shown["7"]


@pytest.mark.parametrize(
    ("inputs", "dense_steps"), [({}, 2), ({"dense_first_steps": 0}, 0), ({"dense_first_steps": 1}, 8)]
)
def test_first_steps_do_not_ask_for_sparsity(patch, render, qkv, inputs, dense_steps):
    patched = patch(sparse_tolerance=TOLERANCE, **inputs)
    steps = [render(patched, [qkv], {"sigmas": sigma[None], "sample_sigmas": SCHEDULE}) for sigma in SCHEDULE[:-1]]
    assert [audited.reason is None for _, (audited,) in steps] == [True] * dense_steps + [False] * (8 - dense_steps)


@pytest.mark.parametrize(("start", "dense"), [(0, True), (2, True), (3, False)])
def test_a_sampler_that_starts_after_the_scene_is_set_has_no_dense_steps(patch, model, render, qkv, start, dense):
    model.model.model_sampling = SimpleNamespace(percent_to_sigma={0.2: 0.97}.get)
    step = {"sigmas": SCHEDULE[start : start + 1], "sample_sigmas": SCHEDULE[start:]}
    _, (audited,) = render(patch(sparse_tolerance=TOLERANCE), [qkv], step)
    assert (audited.reason is None) == dense  # A call this short gives a reason if it asks for sparsity.
    assert render(patch(exact_first_steps=0.2), [qkv], step)[1] == []


def test_a_trial_has_its_own_policy_and_tally(plugin, host, patch, clip, qkv, shown):
    attention, patched = plugin.nodes.attention, patch("keel precise")
    policy = attention.sampling.policy_of(patched)
    sparse = replace(policy, choice=attention.choices.choose("keel int8"), sparse_tolerance=TOLERANCE)

    def forward(options):
        return host.attention_pytorch(
            *map(host.AttentionTensorContainer, head(clip, 0)), 1, transformer_options=options
        )

    def sampler():
        with attention.trial.trial(sparse, patched.model_options["transformer_options"], {}) as (options, tally):
            evaluate(patched, forward, options)
        evaluate(patched, lambda _options: call(patched, *qkv, 2))
        return tally

    with prompt():
        density, error = sample(patched, sampler).sparsity()
    assert density < 0.5 and 0 < error < 1.5 * TOLERANCE
    assert shown["7"].startswith("Attention ran 100% on keel precise.") and "bypassed" not in shown["7"]


def test_a_call_too_short_for_sparsity_says_so(patch, render, qkv, shown):
    _, (audited,) = render(patch(sparse_tolerance=TOLERANCE), [qkv])
    assert f"Calls with 100% of the work stayed on dense INT8: {audited.reason}." in shown["7"]


def test_exact_blocks_outrank_sparsity(patch, render, qkv):
    assert render(patch(sparse_tolerance=TOLERANCE, exact_blocks="3"), [qkv], {"block_index": 3})[1] == []


@pytest.mark.parametrize("attention", ["keel precise", "pytorch attention"])
def test_a_backend_without_sparsity_says_so(patch, render, qkv, shown, attention):
    render(patch(attention, sparse_tolerance=TOLERANCE), [qkv])
    assert "sparse_tolerance has no effect" in shown["7"] and "sparse INT8" not in shown["7"]


@pytest.mark.parametrize("name", ["sparse_tolerance", "dense_first_steps"])
@pytest.mark.parametrize("value", [-0.1, 5, float("nan")])
def test_a_bad_share_is_refused_by_name(patch, name, value):
    with pytest.raises(ValueError, match=name):
        patch(**{name: value})
