"""`keel_attention.diffusers` on tiny models of diffusers' own classes."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

diffusers = pytest.importorskip("diffusers")

from denoisers import TEXT, build, flux, h3, sd3, wan  # noqa: E402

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
    with audit() as calls, mock.patch("keel_attention.sdpa_mode.attend", wraps=attend) as spy:
        out = run()
    pairs = zip(calls, spy.call_args_list, strict=True)
    return out, [given.kwargs["sparse"].exact_rows for call, given in pairs if call.density < 0.5]


@pytest.mark.parametrize(("family", "count"), [(wan, 2), (flux, 2), (sd3, 1), (h3, 2)])
def test_dense_and_back(device, caplog, family, count):
    model, run = build(family, device=device)
    exact = run()
    enable(model, backend="int8")
    assert backends(run) == count * ["int8"]
    assert 0 < relative_error(run(), exact) < BOUND
    enable(model, backend="precise")
    assert backends(run) == count * ["precise"]
    disable(model)
    assert torch.equal(run(), exact)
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
    print("ERR", relative_error(out, exact))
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

    def render(**options):
        size = {"height": 64, "width": 64, "num_frames": 1, "num_inference_steps": 2, "guidance_scale": 1}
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
        model.set_attention_backend("flex")
        enable(model, backend="int8")
        assert backends(run) == 2 * ["int8"]
    assert {processor._attention_backend for processor in model.attn_processors.values()} == {"flex"}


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
