"""`keel_attention.diffusers` on tiny models of diffusers' own classes."""

import contextlib
import copy
import functools
import gc
import pickle
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist

diffusers = pytest.importorskip("diffusers")

from denoisers import TEXT, ace_step, build, flux, h3, kandinsky, sd3, wan  # noqa: E402

from keel_attention import Sparse, attend, audit  # noqa: E402
from keel_attention.bench.inputs import relative_error  # noqa: E402
from keel_attention.diffusers import disable, enable  # noqa: E402
from keel_attention.errors import Unsupported  # noqa: E402

LONG = 64  # The side of the fewest rows that run sparse.
ROWS = LONG * LONG
SPARSE = Sparse(density=0.1)
BOUND = 0.005  # Of a model's output, under dense INT8.


def backends(run):
    with audit() as calls:
        run()
    return [call.backend for call in calls]


def run_sparse(run):
    """The output, and the exact rows of each call that ran sparse."""
    with audit() as calls, mock.patch("keel_attention.integrations.sdpa_mode.attend", wraps=attend) as spy:
        out = run()
    pairs = zip(calls, spy.call_args_list, strict=True)
    return out, [given.kwargs["sparse"].exact_rows for call, given in pairs if call.density < 0.5]


@pytest.mark.parametrize(("family", "count"), [(wan, 2), (flux, 2), (sd3, 1), (h3, 2)])
@pytest.mark.oldest_torch
def test_dense_and_back(device, caplog, family, count):
    model, run = build(family, device=device)
    exact, classes = run(), list(map(type, model.modules()))
    enable(model, backend="int8")
    assert backends(run) == count * ["int8"]
    assert 0 < relative_error(run(), exact) < BOUND
    enable(model, backend="precise")
    assert backends(run) == count * ["precise"]
    disable(model)
    assert torch.equal(run(), exact)
    assert list(map(type, model.modules())) == classes
    assert not caplog.messages


@pytest.mark.parametrize(
    ("family", "text_rows"),
    [
        (wan, [()]),
        (flux, 2 * [((0, TEXT),)]),
        (sd3, [((ROWS, ROWS + TEXT),)]),
        (h3, [((0, TEXT), (TEXT + ROWS, 2 * TEXT + ROWS))]),
    ],
)
def test_sparse_keeps_the_text_rows_exact(device, caplog, family, text_rows):
    model, run = build(family, LONG, device, heads=1)
    exact = run()
    enable(model, backend="int8", sparse=Sparse(density=0.1, exact_rows=[(500, 510)]))
    out, exact_rows = run_sparse(run)
    assert exact_rows == [((500, 510), *rows) for rows in text_rows]
    assert relative_error(out, exact) < 4 * BOUND
    assert not caplog.messages


@torch.no_grad()
def test_it_says_when_it_finds_no_text_rows(caplog):
    model = diffusers.DiTTransformer2DModel(2, 32, num_layers=1, sample_size=8).eval()
    enable(model, sparse=SPARSE)
    model(torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([1]))
    assert "found no text rows in DiTTransformer2DModel" in caplog.text


def wan_pipeline():
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    pipeline = diffusers.WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=vae,
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=build(wan)[0],
        transformer_2=build(wan, heads=1)[0],
        boundary_ratio=0.5,
    )
    pipeline.set_progress_bar_config(disable=True)
    text = torch.randn(1, TEXT, 16)

    def render(pipeline=pipeline, steps=2, **options):
        size = {"height": 64, "width": 64, "num_frames": 1, "num_inference_steps": steps, "guidance_scale": 1}
        return pipeline(prompt_embeds=text, generator=torch.manual_seed(0), output_type="pt", **size, **options).frames

    return pipeline, render


def test_a_pipeline_runs_both_its_denoisers_on_keel_but_not_its_autoencoder():
    pipeline, render = wan_pipeline()
    exact = render()
    enable(pipeline, backend="int8")
    with audit() as calls:
        assert 0 < relative_error(render(), exact) < BOUND
    assert [call.shape[1] for call in calls] == [2, 2, 1, 1]
    disable(pipeline)
    assert torch.equal(render(), exact)


def sparse_steps(render, **options):
    """A 1 for each step that asks for sparsity. These calls are too short for it, and say so."""
    with audit() as calls:
        render(**options)
    return "".join("1" if call.reason else "0" for call in calls[::2])


@pytest.mark.parametrize(
    ("share", "expected"),
    [(None, "0111"), (None, "000111111111111"), (0, "11"), (0.5, "0011"), (1, "00")],
)
def test_the_first_steps_of_every_clip_are_dense(caplog, share, expected):
    pipeline, render = wan_pipeline()
    enable(pipeline, sparse=SPARSE, dense_first_steps=share)
    assert [sparse_steps(render, steps=len(expected)) for _ in range(2)] == 2 * [expected]
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_first_steps_after_an_interrupt_on_a_new_scheduler_and_in_a_copy():
    pipeline, render = wan_pipeline()
    enable(pipeline, sparse=SPARSE)
    with pytest.raises(KeyboardInterrupt):
        render(steps=4, callback_on_step_end=mock.Mock(side_effect=KeyboardInterrupt))
    assert sparse_steps(render, steps=4) == "0111"
    assert sparse_steps(render, steps=4, pipeline=copy.deepcopy(pipeline)) == "0111"
    pipeline.scheduler = diffusers.UniPCMultistepScheduler()
    assert sparse_steps(render, steps=4) == "0111"


def test_the_first_steps_on_a_scheduler_that_does_not_count_them():
    model = diffusers.DiTTransformer2DModel(2, 32, out_channels=4, num_layers=1, sample_size=8).eval()
    pipeline = diffusers.DiTPipeline(model, diffusers.AutoencoderKL(), diffusers.DDIMScheduler())
    enable(pipeline, sparse=SPARSE)
    with audit() as calls:
        pipeline([1], num_inference_steps=4)
    assert [call.reason is not None for call in calls] == [False, True, True, True]


def test_a_model_that_outlives_its_pipeline_stays_dense_and_says_so(caplog):
    pipeline = wan_pipeline()[0]
    pipeline.transformer, run = build(wan)
    enable(pipeline, sparse=SPARSE)
    alive = weakref.ref(pipeline)
    del pipeline
    gc.collect()
    assert alive() is None
    assert sparse_steps(run) == "0"
    assert "cannot tell the pipeline's step" in caplog.text


@pytest.mark.oldest_torch
def test_a_compiled_model_is_not_compiled_again_for_each_step():
    pipeline, render = wan_pipeline()
    pipeline.transformer_2 = pipeline.transformer
    enable(pipeline, backend="int8", sparse=SPARSE)
    pipeline.transformer.compile(backend="eager", fullgraph=True)
    assert sparse_steps(render, steps=3) == "011"
    with torch.compiler.set_stance("fail_on_recompile"):
        assert sparse_steps(render, steps=6) == "001111"


def test_the_options_can_change_between_steps():
    pipeline, render = wan_pipeline()
    enable(pipeline, backend="precise")

    def after_step(pipeline, step, timestep, tensors):
        enable(pipeline, backend="int8")
        return tensors

    assert backends(lambda: render(callback_on_step_end=after_step)) == ["precise", "precise", "int8", "int8"]


def test_it_overrides_diffusers_backend_and_gives_it_back():
    model, run = build(flux)
    with diffusers.attention_backend("native"):  # set_attention_backend also sets the whole process's.
        model.set_attention_backend("_native_cudnn")
        enable(model, backend="int8")
        assert backends(run) == 2 * ["int8"]
    assert {processor._attention_backend for processor in model.attn_processors.values()} == {"_native_cudnn"}


def test_a_block_mask_on_flex_is_left_alone_and_named(caplog):
    model, run = build(kandinsky)
    with diffusers.attention_backend("native"), torch.compiler.set_stance("force_eager"):
        model.set_attention_backend("flex")
        expected = run()
        enable(model, backend="int8")
        assert torch.equal(run(), expected)
    assert "leaves Kandinsky5AttnProcessor on the backend 'flex'" in caplog.text


@pytest.mark.parametrize("for_the_process", [False, True])
def test_a_sliding_window_on_flash_is_left_alone_and_named(caplog, monkeypatch, for_the_process):
    def flash(query, key, value, window_size=None, **_):
        rows = torch.arange(query.shape[1])
        mask = window_size and (rows - rows[:, None]).abs() <= window_size[0]
        qkv = (x.transpose(1, 2) for x in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*qkv, mask).transpose(1, 2)

    model, run = build(ace_step)
    expected, name = run(), diffusers.AttentionBackendName.FLASH
    registry = diffusers.models.attention_dispatch._AttentionBackendRegistry
    monkeypatch.setitem(registry._backends, name, flash)
    if for_the_process:
        monkeypatch.setattr(registry, "_active_backend", name)
    else:
        monkeypatch.setattr(type(model.layers[0].self_attn.processor), "_attention_backend", name)
    enable(model, backend="int8")
    assert relative_error(run(), expected) < 1e-5
    assert "leaves AceStepAttnProcessor2_0 on the backend 'flash'" in caplog.text


@pytest.mark.parametrize("keel_first", [True, False])
def test_beside_a_cache(caplog, keel_first):
    model, run = build(wan)
    if keel_first:
        enable(model, backend="int8")
    model.enable_cache(diffusers.PyramidAttentionBroadcastConfig(2))
    if not keel_first:
        enable(model, backend="int8")
    with model.cache_context("cond", timestep=500):
        assert [len(backends(run)) for _ in range(3)] == [2, 1, 2]
    model.disable_cache()
    assert backends(run) == 2 * ["int8"]
    assert not caplog.messages


@torch.no_grad()
def test_guidance_that_skips_the_scores_still_skips_them():
    model = diffusers.DiTTransformer2DModel(2, 32, num_layers=2, sample_size=8).eval()
    enable(model, backend="int8")
    skip = {"skip_attention": False, "skip_attention_scores": True, "skip_ff": False}
    diffusers.apply_layer_skip(model, diffusers.LayerSkipConfig([0], "transformer_blocks", **skip))
    assert backends(lambda: model(torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([1]))) == ["int8"]


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
@torch.no_grad()
def test_a_copy_runs_its_own_weights_and_is_disabled_alone(clone):
    model, inputs = flux(12)
    enable(model, backend="int8", sparse=SPARSE)
    expected, other = model(**inputs).sample, clone(model)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(other(**inputs).sample, expected)
    disable(other)
    assert [backends(functools.partial(each, **inputs)) for each in (model, other)] == [2 * ["int8"], []]


def test_an_interrupt_leaves_no_mode_behind():
    model, run = build(wan)
    enable(model, backend="int8")
    model.blocks[0].attn1.to_q.register_forward_hook(mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        run()
    assert not torch.overrides._get_current_function_mode_stack()


def test_it_outlasts_new_processors():
    model, run = build(flux)
    enable(model, backend="int8")
    model.set_attn_processor(diffusers.models.transformers.transformer_flux.FluxAttnProcessor())
    model.fuse_qkv_projections()
    assert backends(run) == 2 * ["int8"]


def test_it_names_a_processor_that_it_cannot_reach(caplog):
    model = diffusers.DiTTransformer2DModel(2, 32, num_layers=1, sample_size=8).eval()
    model.transformer_blocks[0].attn1.set_processor(diffusers.models.attention_processor.AttnProcessor())
    enable(model)
    with torch.no_grad():
        model(torch.randn(1, 4, 8, 8), torch.tensor([1]), torch.tensor([1]))
    assert "Keel did not run in AttnProcessor" in caplog.text


@pytest.mark.parametrize("keel_first", [True, False])
@pytest.mark.parametrize("kind", ["group", "sequential"])
def test_beside_offloading(kind, keel_first):
    accelerate = pytest.importorskip("accelerate")
    model, run = build(flux)
    exact, cpu = run(), torch.device("cpu")
    if keel_first:
        enable(model, backend="int8")
    if kind == "group":
        model.enable_group_offload(cpu, cpu, offload_type="leaf_level")
    else:
        accelerate.cpu_offload(model, cpu)
    if not keel_first:
        enable(model, backend="int8")
    assert backends(run) == 2 * ["int8"]
    disable(model)
    assert torch.equal(run(), exact)
    enable(model, backend="precise")
    assert backends(run) == 2 * ["precise"]


@pytest.mark.oldest_torch
def test_compiled_blocks_are_whole_graphs_and_learn_the_text_rows():
    model, run = build(flux, LONG, heads=1)
    enable(model, backend="int8", sparse=SPARSE)
    eager = run()
    model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert torch.equal(run(), eager)


def test_what_holds_no_denoiser_is_refused():
    with pytest.raises(TypeError, match="pipeline or model, not str"):
        enable("Wan-AI/Wan2.1-T2V-1.3B-Diffusers")
    with pytest.raises(ValueError, match="replace_sdpa"):
        enable(torch.nn.Linear(1, 1))


def test_a_bad_option_changes_nothing():
    model, run = build(wan)
    enable(model, backend="int8")
    with pytest.raises(ValueError, match="backend must be one of"):
        enable(model, backend="fp8")
    with pytest.raises(ValueError, match="from 0 to 1"):
        enable(model, dense_first_steps=2)
    with pytest.raises(ValueError, match="needs a pipeline"):
        enable(model, dense_first_steps=0.2)
    assert backends(run) == 2 * ["int8"]


def gathered(tensor, gather_dim, group):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts, gather_dim)


@contextlib.contextmanager
def context_parallel(model, device, **degrees):
    """diffusers asks for an accelerator even when it is given a mesh of CPUs.

    It joins the output by PyTorch's functional all-gather, which crashes on gloo with CUDA tensors (torch 2.11).
    """
    config = diffusers.ContextParallelConfig(**degrees)
    config.mesh = dist.init_device_mesh(device, config.mesh_shape, mesh_dim_names=config.mesh_dim_names)
    answers = {"device_count": lambda: 1, "current_accelerator": lambda: torch.device("cpu")}
    with contextlib.ExitStack() as patches:
        if device == "cpu":
            patches.enter_context(mock.patch.multiple(torch.accelerator, **answers))
        elif dist.get_backend() == "gloo":
            patches.enter_context(mock.patch("torch.distributed._functional_collectives.all_gather_tensor", gathered))
        model.enable_parallelism(config=config)
        yield


def on_ulysses(rank, family, side, device, sparse, anything):
    model, run = build(family, side, device)
    enable(model, backend="int8", sparse=sparse)
    with context_parallel(model, device, ulysses_degree=2, ulysses_anything=anything), audit() as calls:
        return *run_sparse(run), [(call.backend, call.shape) for call in calls]


@pytest.mark.parametrize(("family", "rows"), [(wan, 144), (flux, TEXT + 144), (h3, 2 * TEXT + 144)])
def test_ulysses_context_parallelism(processes, device, family, rows):
    exact = build(family, 12, device)[1]()
    for out, _, calls in processes.run(2, on_ulysses, family, 12, device, None, False, device=device):
        assert ("int8", (1, 1, 1, rows, rows, 32)) in calls  # One of the two heads, and all the rows.
        assert 0 < relative_error(out, exact) < BOUND


@pytest.mark.parametrize("shares", [(12, 12), (13, 12)])  # On gloo, diffusers cannot gather an uneven image.
def test_sparse_ulysses_keeps_each_ranks_text_rows_exact(processes, device, shares):
    family, second = functools.partial(flux, text=sum(shares)), shares[0] + ROWS // 2
    exact, text = build(family, LONG, device)[1](), {*range(shares[0]), *range(second, second + shares[1])}
    uneven = shares[0] != shares[1]
    for out, exact_rows, _ in processes.run(2, on_ulysses, family, LONG, device, SPARSE, uneven, device=device):
        assert len(exact_rows) == 2
        for ranges in exact_rows:
            covered = {row for bounds in ranges for row in range(*bounds)}
            assert text <= covered
            assert len(covered) < 2 * len(text)
        assert relative_error(out, exact) < 4 * BOUND


def on_a_ring(rank):
    model, _ = build(wan)
    with context_parallel(model, "cpu", ring_degree=2), pytest.raises(Unsupported) as raised:
        enable(model)
    return str(raised.value)


def test_ring_attention_is_refused(processes):
    assert all("Use ulysses_degree" in message for message in processes.run(2, on_a_ring))
