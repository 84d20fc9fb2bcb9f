"""`replace_sdpa`, on bare calls, on torch's own modules and on a trained transformers model."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import keel_attention
from keel_attention import Sparse, attention, audit, replace_sdpa
from keel_attention.bench.inputs import make, relative_error

pytestmark = pytest.mark.oldest_torch


@pytest.fixture
def qkv():
    return make("gaussian", 200, 200, heads=4, dim=64, dtype=torch.float32)


def test_every_argument_reaches_keel(qkv, device):
    q, k, v = (x.to(device) for x in qkv)
    k, v, mask = k[:, :2], v[:, :2], torch.rand(200, 200, device=device) < 0.5
    with replace_sdpa(backend="int8"):
        masked = sdpa(q, k, v, mask, scale=torch.tensor(0.25), enable_gqa=True)
        causal = sdpa(query=q, key=k, value=v, is_causal=True, enable_gqa=True)
    assert torch.equal(masked, attention(q, k, v, attn_mask=mask, scale=0.25, backend="int8"))
    assert torch.equal(causal, attention(q, k, v, is_causal=True, backend="int8"))


def test_sparse(device):
    qkv, sparse = make("video", 4200, 4200, heads=1, dim=64, device=device), Sparse(density=0.2)
    with replace_sdpa(backend="int8", sparse=sparse), audit() as calls:
        out = sdpa(*qkv)
    assert calls[0].density < 0.3
    assert torch.equal(out, attention(*qkv, backend="int8", sparse=sparse))


def test_it_holds_only_on_its_thread_and_until_it_ends(qkv):
    exact, results = sdpa(*qkv), []
    with pytest.raises(KeyError), replace_sdpa(backend="int8"):
        other = threading.Thread(target=lambda: results.append(sdpa(*qkv)))
        other.start()
        other.join()
        raise KeyError
    assert torch.equal(results[0], exact)
    assert torch.equal(sdpa(*qkv), exact)


def test_the_innermost_choice_decides(qkv):
    with replace_sdpa(backend="int8"), audit() as calls:
        with replace_sdpa(backend="precise"):
            sdpa(*qkv)
        with replace_sdpa(backend="pytorch"):
            sdpa(*qkv)
        attention(*qkv, backend="pytorch")
        sdpa(*qkv)
    assert [call.backend for call in calls] == ["precise", "pytorch", "pytorch", "int8"]


def with_gradients(q, k, v):
    q = q.clone().requires_grad_()
    return torch.autograd.grad(sdpa(q, k, v).square().sum(), q)[0]


def with_tangents(q, k, v):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(sdpa(q, forward_ad.make_dual(k, v), v)).tangent


class Subclass(torch.Tensor):
    pass


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda *qkv: sdpa(*qkv, dropout_p=0.5), "dropout"),
        (with_gradients, "gradients"),
        (with_tangents, "gradients"),
        (lambda q, k, v: sdpa(q.as_subclass(Subclass), k, v), "subclass"),
        (lambda *qkv: torch.vmap(sdpa)(*qkv), "torch.func"),
    ],
)
def test_what_keel_cannot_take_stays_on_pytorch_with_one_warning(qkv, caplog, call, reason):
    with torch.random.fork_rng([]):
        expected = call(*qkv)
    with replace_sdpa(backend="int8"):
        assert torch.equal(call(*qkv), expected)
        call(*qkv)
    assert sum(reason in message for message in caplog.messages) == 1


def test_a_repeated_call_of_attention_does_not_drop_a_tangent(qkv):
    q, k, v = qkv
    attention(q, k, v, backend="int8")
    with forward_ad.dual_level(), pytest.raises(keel_attention.errors.Unsupported, match="gradients"):
        attention(forward_ad.make_dual(q, v), k, v, backend="int8")


@pytest.mark.parametrize("backend", ["int8", "pytorch"])
@pytest.mark.parametrize("mask_rows", [1, 200])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_row_that_a_finite_fill_covers_wholly_attends_as_in_pytorch(qkv, device, dtype, mask_rows, backend):
    q, k, v = (x.to(device, dtype) for x in qkv)
    mask = q.new_zeros(1, 4, mask_rows, 200)
    mask[:, 0, :50] = mask[:, 1, :, 100:] = torch.finfo(dtype).min
    mask[:, 2, :50] = -torch.inf
    with sdpa_kernel(SDPBackend.MATH):
        expected = sdpa(q, k, v, mask)
    with replace_sdpa(backend=backend), audit() as calls:
        out = sdpa(q, k, v, mask.expand(-1, -1, 200, -1))
    assert calls[0].backend == backend
    assert max(relative_error(out[:, head, :50], expected[:, head, :50]) for head in (0, 1, 3)) < 0.02
    assert not out[:, 2, :50].any()


def test_grouped_heads_still_need_enable_gqa(qkv):
    q, k, v = qkv
    with replace_sdpa(backend="int8"), pytest.raises(RuntimeError, match="must match"):
        sdpa(q, k[:, :2], v[:, :2])


def test_a_bad_option_raises_at_once():
    with pytest.raises(ValueError, match="backend must be one of"):
        replace_sdpa(backend="fp8")
    with pytest.raises(TypeError, match="sparse must be"):
        replace_sdpa(sparse=0.1)


@torch.no_grad()
def test_torchs_own_transformer_layer():
    layer, x = torch.nn.TransformerEncoderLayer(128, 2, 64, batch_first=True).eval(), torch.randn(2, 100, 128)
    padding = torch.arange(100) >= torch.tensor([[100], [60]])
    with replace_sdpa(backend="precise"), replace_sdpa(backend="int8"), audit() as calls:
        out = layer(x, src_key_padding_mask=padding)
    assert [call.backend for call in calls] == ["int8"]
    assert 0 < relative_error(out, layer(x, src_key_padding_mask=padding)) < 0.005


def test_a_compiled_function_is_one_graph_with_keel_in_it(qkv):
    compiled = torch.compile(lambda q, k, v: 2 * sdpa(q, k, v), backend="aot_eager", fullgraph=True)
    with replace_sdpa(backend="int8"):
        out = compiled(*qkv)
    assert torch.equal(out, 2 * attention(*qkv, backend="int8"))
    assert torch.equal(compiled(*qkv), 2 * sdpa(*qkv))


@pytest.mark.once
@torch.no_grad()
def test_a_trained_transformers_model(device):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa").to(device)
    except OSError as error:
        pytest.skip(f"needs facebook/dinov2-small from Hugging Face: {error}")
    y, x = torch.meshgrid(2 * [torch.linspace(-2, 2, 224, device=device)], indexing="ij")
    picture = torch.stack([(3 * x).sin() * y, (x.hypot(y) < 1) * 2.0 - 1, (x * y * 4).cos()])[None]
    exact = model(picture).last_hidden_state
    with replace_sdpa(backend="int8"), audit() as calls:
        out = model(picture).last_hidden_state
    assert [(call.backend, call.shape) for call in calls] == 12 * [("int8", (1, 6, 6, 257, 257, 64))]
    assert 0 < relative_error(out, exact) < 0.04


@pytest.mark.once
def test_the_package_needs_no_diffusers():
    code = (
        "import sys; sys.modules['diffusers'] = None; import keel_attention; assert 'torch' not in sys.modules\n"
        "from keel_attention import *; keel_attention.parallel.attention\n"
        "try: keel_attention.diffusers\n"
        "except ImportError as error: print(error.name)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=Path(keel_attention.__file__).parents[1])
    assert output.split() == [b"diffusers"]
