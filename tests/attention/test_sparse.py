"""Sparse attention: its error budget, its audit, and what it takes."""

import math

import pytest
import torch
from judge import assert_attends, noise

import keel_attention
from keel_attention import Sparse, attention, audit, cancellable, native
from keel_attention.bench.inputs import make, reference, relative_error
from keel_attention.errors import Unsupported
from keel_attention.safety import gate

ROWS = 4200  # Just long enough, and no multiple of a tile or a block.
EVERY_TILE = Sparse(density=1.0)
SPARSE_KERNELS = [kernel for kernel in native.load().kernels() if kernel["sparse"]]


def scene(heads=1, key_heads=None, batch=1, queries=ROWS, keys=ROWS, dim=64, sharpness=1.0, dtype=torch.bfloat16):
    """Rows lie at random on a square and attend to their neighbours, so only grouping finds the tiles to keep."""
    key_heads = key_heads or heads
    waves, phases = 5 * torch.randn(key_heads, 2, dim), math.tau * torch.rand(key_heads, 1, dim)
    q = (torch.rand(batch, key_heads, heads // key_heads * queries, 2) @ waves + phases).cos()
    q = q.view(batch, heads, queries, dim) * (16 * sharpness / math.sqrt(dim))
    k = (torch.rand(batch, key_heads, keys, 2) @ waves + phases).cos()
    return [(x + spread * torch.randn_like(x)).to(dtype) for x, spread in ((q, 0.1), (k, 0.1), (k.flip(3), 0.5))]


def audited(run, *tensors, **options):
    with audit() as calls:
        result = run(*tensors, **options)
    (call,) = calls
    return result, call


def head_errors(result, expected):
    return ((result.double() - expected.double()).norm(dim=(2, 3)) / expected.double().norm(dim=(2, 3))).flatten()


def assert_honest(call, result, full):
    errors = head_errors(result, full)
    truth = float(errors.square().mean().sqrt())
    assert abs(call.error - truth) <= max(0.25 * truth, 0.005)
    return errors


@pytest.mark.parametrize("dim", [64, 128])
def test_a_tolerance_bounds_the_error_and_buys_tiles(int8, dim):
    qkv = scene(dim=dim, sharpness=3)
    full, densities = int8(*qkv, sparse=EVERY_TILE), []
    assert_attends(full, *qkv)
    for tolerance in (0.02, 0.05):
        out, call = audited(int8, *qkv, sparse=Sparse(tolerance=tolerance))
        assert 0.6 * tolerance <= assert_honest(call, out, full).max() <= 1.15 * tolerance
        assert call.reason is None
        densities.append(call.density)
    assert 0 < densities[1] < densities[0] < 0.4


def test_each_head_gets_its_own_share(int8):
    easy, hard = scene(), noise(heads=1, queries=ROWS, keys=ROWS, dim=64)
    qkv = [torch.cat(pair, 1) for pair in zip(easy, hard, strict=True)]
    out, call = audited(int8, *qkv, sparse=Sparse(tolerance=0.05))
    assert call.head_errors[0] > 0.02
    assert call.head_errors[1] == 0
    assert 0.5 < call.density < 0.7
    assert_attends(out[:, 1:], *hard)


def test_rare_queries_that_are_unlike_the_rest_count(int8):
    """One query in 200 has no neighbours and seeks a single key, so these few make nearly all of the error."""
    q, k, v = scene(sharpness=0.5)
    k[:, :, ::200] = torch.randn_like(k[:, :, ::200])
    q[:, :, 7::200] = 2 * k[:, :, ::200]
    out, call = audited(int8, q, k, v, sparse=Sparse(tolerance=0.03))
    assert assert_honest(call, out, int8(q, k, v, sparse=EVERY_TILE)).max() <= 1.15 * 0.03


@pytest.mark.windows
@pytest.mark.parametrize(
    "inputs", [scene, lambda: noise(heads=1, queries=ROWS, keys=ROWS, dim=64)], ids=["scene", "noise"]
)
def test_a_density_fixes_the_share_of_tiles(int8, inputs):
    qkv = inputs()
    out, call = audited(int8, *qkv, sparse=Sparse(density=0.15))
    assert call.density == pytest.approx(0.15, abs=0.015)
    assert_honest(call, out, int8(*qkv, sparse=EVERY_TILE))


def test_exact_rows_are_dense_as_queries_and_as_keys(int8):
    q, k, v = noise(heads=1, queries=ROWS, keys=ROWS, dim=64)
    exact = torch.cat([torch.arange(3, 90), torch.arange(4100, ROWS)])
    sparse = Sparse(density=0.02, exact_rows=[(4100, 9999), (3, 60), (50, 90), (7, 7)])
    assert_attends(int8(q, k, v, sparse=sparse)[:, :, exact], q[:, :, exact], k, v)
    only_exact_keys_count = torch.full((ROWS,), -20.0).index_fill(0, exact, 0)
    assert_attends(int8(q, k, v, only_exact_keys_count, sparse=sparse), q, k, v, only_exact_keys_count)


def test_any_number_of_exact_ranges(int8):
    q, k, v = noise(heads=1, queries=ROWS, keys=ROWS, dim=64)
    starts = [*range(0, 200, 10), *range(1000, 4000, 300)]
    out, call = audited(int8, q, k, v, sparse=Sparse(density=0.02, exact_rows=[(row, row + 1) for row in starts]))
    assert_attends(out[:, :, starts], q[:, :, starts], k, v)
    assert call.density < 0.15


def test_batches_grouped_heads_key_masks_and_lse(int8):
    q, k, v = scene(batch=2, heads=2, key_heads=1, keys=ROWS + 300, dim=40, dtype=torch.float16)
    bias = torch.randn(2, 1, 1, ROWS + 300) / 2
    bias[0, ..., 1000:2500] = -math.inf
    expected, expected_lse = reference(q[:, :, ::9], k, v, bias)
    k[0, :, 1000:2500] = v[0, :, 1000:2500] = math.nan  # Hidden keys are never read.
    (out, lse), call = audited(int8, q, k, v, bias, sparse=Sparse(tolerance=0.04), return_lse=True)
    assert head_errors(out[:, :, ::9], expected).max() <= 0.05
    assert (lse[:, :, ::9] - expected_lse).square().mean().sqrt() < 0.1
    assert call.density < 0.4


def test_a_mask_that_hides_every_key_gives_zeros(int8):
    hidden = torch.zeros(ROWS, dtype=torch.bool)
    (out, lse), call = audited(int8, *scene(), hidden, sparse=Sparse(tolerance=0.05), return_lse=True)
    assert not out.any()
    assert lse.isneginf().all()
    assert (call.density, call.error) == (0, 0)


@pytest.mark.parametrize("odd", ["zeros", "same keys", "huge", "tiny", "sink", "negative scale"])
def test_odd_inputs_stay_within_the_tolerance(int8, odd):
    q, k, v = scene(dim=32, dtype=torch.float32)
    scale = -(32**-0.5) if odd == "negative scale" else None
    if odd == "zeros":
        q = q * 0
    elif odd == "same keys":
        k = k[:, :, :1].expand_as(k)
    elif odd == "sink":
        q[..., 0], k[..., 0], v = 4, 0, v + 1
        k[:, :, 9, 0], v[:, :, 9] = 20, 0
    elif odd != "negative scale":
        size = 1e15 if odd == "huge" else 1e-15
        q, k, v = q / size, k * size, v * size
    out, full = (int8(q, k, v, scale=scale, sparse=sparse) for sparse in (Sparse(tolerance=0.03), EVERY_TILE))
    assert relative_error(out, full) <= 1.15 * 0.03
    expected = reference(q[:, :, ::9], k, v, scale=scale)[0]
    dense_error = relative_error(int8(q, k, v, scale=scale)[:, :, ::9], expected)
    assert relative_error(full[:, :, ::9], expected) <= 1.1 * dense_error + 0.001


@pytest.mark.parametrize(
    ("sinks", "sharpness", "logit", "value"),
    [(1, 0.1, 9, 0), (1, 0.1, 11, 1), (1, 0.5, 13, 0), (4, 0.1, 9, 1), (4, 0.1, 13, 0), (4, 0.5, 11, 0)],
)
def test_the_weights_that_round_to_zero_beside_a_summarised_sink_count_as_error(int8, sinks, sharpness, logit, value):
    """A sink's own summary is nearly exact, but the others' weights are rounded against it."""
    q, k, v = scene(dim=32, sharpness=sharpness, dtype=torch.float32)
    q[..., 0], k[..., 0], v = 4, 0, v + 1
    k[:, :, :sinks, 0], v[:, :, :sinks] = (logit - math.log(sinks)) * math.sqrt(32) / 4, value * torch.randn(32)
    full = int8(q, k, v, sparse=EVERY_TILE)
    assert relative_error(int8(q, k, v, sparse=Sparse(tolerance=0.03)), full) <= 1.15 * 0.03
    out, call = audited(int8, q, k, v, sparse=Sparse(density=0.01))
    assert call.error >= 0.75 * relative_error(out, full) > 0.02


def test_nan_reaches_the_rows_that_see_it(int8):
    q, k, v = scene(heads=2, dim=32)
    q[0, 0, 77, 3] = k[0, 1, 500, 1] = math.nan
    out = int8(q, k, v, sparse=Sparse(density=0.1))
    assert out[0, 0].isnan().any(1).nonzero().tolist() == [[77]]
    assert out[0, 1].isnan().all()


@pytest.mark.windows
def test_the_bits_depend_on_the_input_alone(int8):
    q, k, v = (x.to(int8.device) for x in scene(heads=3, dim=32))
    sparse = Sparse(tolerance=0.05, exact_rows=[(0, 10)])
    expected, first = audited(int8, q, k, v, sparse=sparse)
    int8(v[:, :1], q[:, :1], k[:, :1], sparse=sparse)
    for limit in (0, 4_500_000):
        out, call = audited(int8, q, k, v, sparse=sparse, scratch_limit=limit)
        assert torch.equal(out, expected)
        assert (call.density, call.head_errors) == (first.density, first.head_errors)
    assert torch.equal(int8(q[:, 1:2], k[:, 1:2], v[:, 1:2], sparse=sparse), expected[:, 1:2])
    assert torch.equal(int8(q, k, v, sparse=sparse, out=q), expected)


@pytest.mark.parametrize(
    ("sizes", "options", "reason"),
    [
        ({"keys": ROWS}, {}, "fewer than 4,096"),
        ({"queries": ROWS}, {}, "fewer than 4,096"),
        ({}, {"is_causal": True}, "causal"),
        ({}, {"attn_mask": torch.ones(300, 1, dtype=torch.bool)}, "mask differs"),
        ({"dim": 160}, {}, "over 128"),
        ({}, {"backend": "precise"}, "precise"),
        ({"queries": 30}, {"backend": "pytorch"}, "PyTorch"),
        ({}, {}, "every row is exact"),
    ],
)
def test_a_call_that_sparsity_cannot_take_runs_dense_and_says_so(int8, request, sizes, options, reason):
    if "fewer" not in reason:
        request.getfixturevalue("short_sparse_calls")
    qkv = noise(**{"heads": 1, "queries": 300, "keys": 300, "dim": 32} | sizes)
    out, call = audited(int8, *qkv, sparse=Sparse(density=0.1, exact_rows=[(0, ROWS)]), **options)
    assert torch.equal(out, int8(*qkv, **options))
    assert (call.density, call.error) == (1.0, 0.0)
    assert reason in call.reason


@pytest.mark.oldest_torch
@pytest.mark.parametrize("obstacle", ["refused", "launch"])
def test_without_a_sparse_kernel_the_call_stays_on_int8(short_sparse_calls, monkeypatch, obstacle):
    qkv, run = noise(queries=300, keys=300), native.operator()
    expected = attention(*qkv, backend="int8")
    if obstacle == "launch":
        monkeypatch.setattr(native, "operator", lambda: lambda *given: 701 if given[11] else run(*given))
    else:
        card = native.load().Card(120, 36, 2_570_000, 101_376)
        monkeypatch.setattr(native, "card", lambda _: card)
        monkeypatch.setattr(keel_attention.call.layouts, "gpu_index", lambda _: 0)
        monkeypatch.setattr(gate, "note_call", lambda *_: None)
        monkeypatch.setattr(gate, "refusal", lambda _, kernel: "it was refused" if "sparse" in kernel else None)
    out, call = audited(keel_attention.attend, *qkv, backend="int8", sparse=Sparse(tolerance=0.05))
    assert (call.backend, call.density) == ("int8", 1)
    assert obstacle in call.reason
    assert relative_error(out, expected) < 0.001


def test_the_tolerance_is_no_part_of_a_plan(short_sparse_calls):
    qkv = scene(queries=512, keys=2048, dim=32, sharpness=2)
    settings = Sparse(tolerance=0.01), Sparse(density=0.5), Sparse(tolerance=1e-60)
    densities = [audited(attention, *qkv, backend="int8", sparse=each)[1].density for each in settings]
    assert densities[0] < 1
    assert densities[1:] == [pytest.approx(0.5, abs=0.1), 1]
    assert len(keel_attention.call.route.known) == 1


def test_audits_nest_and_see_dense_calls():
    qkv = noise(queries=20, keys=30)
    with audit() as outer:
        attention(*qkv, backend="int8")
        with audit() as inner:
            keel_attention.attend(*qkv)
    attention(*qkv)
    assert [(call.backend, call.density, call.error, call.reason) for call in outer] == [
        ("int8", 1.0, 0.0, None),
        ("pytorch", 1.0, 0.0, None),
    ]
    assert inner == outer[1:]
    assert inner[0].shape == (1, 2, 2, 20, 30, 128)


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({}, ValueError, "either a tolerance or a density"),
        ({"tolerance": 0.1, "density": 0.1}, ValueError, "either"),
        ({"tolerance": 0}, ValueError, "tolerance must be over 0"),
        ({"tolerance": 5}, ValueError, "0.05 is 5%"),
        ({"density": math.nan}, ValueError, "density"),
        ({"density": "0.1"}, TypeError, "density must be a number"),
        ({"density": True}, TypeError, "density must be a number"),
        ({"density": 0.1, "exact_rows": (0, 5)}, TypeError, "pairs"),
        ({"density": 0.1, "exact_rows": [(0.5, 5)]}, TypeError, "pairs"),
        ({"density": 0.1, "exact_rows": [(5, 2)]}, ValueError, "start <= stop"),
        ({"density": 0.1, "exact_rows": [(-1, 2)]}, ValueError, "0 <= start"),
    ],
)
def test_bad_settings_are_named(options, error, text):
    with pytest.raises(error, match=text):
        Sparse(**options)


def test_sparse_must_be_a_sparse():
    with pytest.raises(TypeError, match="sparse must be"):
        attention(*noise(), sparse=0.05)


@pytest.mark.parametrize("capability", [86, 90, 120])
@pytest.mark.parametrize("rows", [30_000, 110_000, 335_000])
def test_scratch_stays_under_256_mib_in_short_launches(capability, rows):
    module, shape = native.load(), (1, 56, 56, rows, rows, 128)
    card = module.Card(capability, 36, 2_570_000, 232_448)
    plan, dense = (
        module.Plan(module.Problem(shape, exact_rows=each), module.Options(), card) for each in ([(0, 5000)], None)
    )
    assert plan.kernel.endswith("_sparse")
    assert plan.scratch_bytes < 256 << 20
    assert plan.pieces >= 0.7 * dense.pieces


def test_a_long_sparse_call_can_be_cancelled(device):
    heads, rows = (64, 300_000) if device == "cuda" else (2_000, ROWS)
    qkv = [x.expand(-1, heads, -1, -1) for x in noise(heads=1, queries=rows, keys=rows, dim=32, device=device)]

    def cancel():
        raise KeyboardInterrupt

    with cancellable(cancel), pytest.raises(KeyboardInterrupt):
        attention(*qkv, backend="int8", sparse=Sparse(tolerance=0.05), scratch_limit=0)


@pytest.mark.oldest_torch
def test_it_compiles_and_is_audited(device):
    def model(q, k, v):
        return attention(q, k, v, backend="int8", sparse=Sparse(tolerance=0.05, exact_rows=[(0, 9)]))

    qkv = [x.to(device) for x in scene(dim=32)]
    torch.compiler.reset()
    out, call = audited(torch.compile(model, fullgraph=True, backend="aot_eager"), *qkv)
    assert torch.equal(out, model(*qkv))
    assert call.density < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", SPARSE_KERNELS, ids=lambda kernel: kernel["name"])
def test_every_sparse_kernel_follows_the_cpu_reference(kernel):
    """Rounding sends a few rows to other tiles, so the two agree in how many they keep, not in their bits.

    It changes the pilot's rows too, and with them one head's density by about a fifth. So this takes many heads.
    """
    qkv = list(make("video", 6000, 9000, heads=16, dim=kernel["dim"]))
    options = {"backend": "int8", "kernel": kernel["name"], "sparse": Sparse(tolerance=0.03)}
    _, on_cpu = audited(attention, *qkv, **options)
    qkv = [x.cuda() for x in qkv]
    try:
        out, call = audited(attention, *qkv, **options)
    except Unsupported as reason:
        pytest.skip(str(reason))
    if call.reason and "runs on" in call.reason:
        pytest.skip(call.reason)
    assert call.kernel == kernel["name"]
    assert call.density == pytest.approx(on_cpu.density, rel=0.15)
    assert relative_error(out, reference(*qkv)[0]) <= 1.15 * 0.03


@pytest.mark.gpu
def test_auto_takes_a_sparse_call_and_auditing_adds_no_wait():
    qkv = [x.cuda() for x in scene()]
    _, expected = audited(attention, *qkv, sparse=Sparse(tolerance=0.05))
    torch.cuda.synchronize()
    torch.cuda._sleep(1_000_000_000)
    calls = [audited(attention, *qkv, sparse=Sparse(tolerance=0.05))[1] for _ in range(3)]
    assert not torch.cuda.current_stream().query()
    assert [call.density for call in calls] == 3 * [expected.density]
    assert expected.density < 0.4


@pytest.mark.gpu
def test_graph_replay_routes_afresh():
    qkv, sparse = [x.cuda() for x in noise(heads=1, queries=ROWS, keys=ROWS, dim=64)], Sparse(tolerance=0.05)
    attention(*qkv, sparse=sparse)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, call = audited(attention, *qkv, sparse=sparse)
    graph.replay()
    assert call.density == 1
    for x, new in zip(qkv, scene(), strict=True):
        x.copy_(new)
    graph.replay()
    assert call.density < 0.4
    assert torch.equal(out, attention(*qkv, sparse=sparse))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["portable", None])
def test_the_longest_clip_on_h3s_layout(kernel):
    """Its offsets pass 2^32."""
    rows = 335_000
    fused = torch.empty(1, rows, 3, 2, 128 * 28, dtype=torch.bfloat16, device="cuda")[..., :128]
    qkv = [part.transpose(1, 2) for part in fused.unbind(2)]
    for x, values in zip(qkv, scene(heads=2, queries=rows, keys=rows, dim=128, sharpness=2), strict=True):
        x.copy_(values)
    options = {"backend": "int8", "kernel": kernel}
    out, call = audited(attention, *qkv, sparse=Sparse(tolerance=0.02, exact_rows=[(0, 4500)]), **options)
    assert assert_honest(call, out, attention(*qkv, sparse=EVERY_TILE, **options)).max() <= 1.15 * 0.02
    assert relative_error(out[:, :, ::999], reference(qkv[0][:, :, ::999], *qkv[1:])[0]) <= 0.03
    assert call.density < 0.2
