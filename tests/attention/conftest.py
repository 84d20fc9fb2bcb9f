import functools

import emulator
import pytest
import torch

import keel_attention.call.route

pytest.register_assert_rewrite("judge")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=["cpu", pytest.param("portable", marks=pytest.mark.gpu), pytest.param("hopper", marks=pytest.mark.gpu)]
)
def int8(request):
    """Attention in INT8 arithmetic on one implementation. Tensors go to its device, and results come back."""
    if request.param == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    where = "cpu" if request.param == "cpu" else "cuda"

    def kernel_for(q, backend):
        hopper_takes_it = backend == "int8" and q.shape[-1] <= 128
        kernel = {"portable": "portable", "hopper": "hopper" if hopper_takes_it else None}.get(request.param)
        return None if backend == "pytorch" else kernel

    def run(q, k, v, attn_mask=None, backend="int8", **options):
        kernel = kernel_for(q, backend)
        mask = None if attn_mask is None else attn_mask.to(where)
        result = keel_attention.attention(
            q.to(where), k.to(where), v.to(where), attn_mask=mask, backend=backend, kernel=kernel, **options
        )
        return tuple(x.to(q.device) for x in result) if isinstance(result, tuple) else result.to(q.device)

    run.device, run.kernel_for = where, kernel_for
    return run


@pytest.fixture
def short_sparse_calls(monkeypatch):
    """Lets a call of a few hundred rows run sparse, which spares the CPU reference most of its time."""
    monkeypatch.setattr("keel_attention.backends.int8.plan.FEWEST_SPARSE_ROWS", 0)


@pytest.fixture
def emulate(monkeypatch):
    """Once it is called, INT8 calls on the CPU run the kernels' own source in place of the reference."""
    if not emulator.LIBRARY.exists():
        pytest.skip("needs Linux on x86-64")
    return lambda: monkeypatch.setattr("keel_attention.native.operator", lambda: emulator.operator)


@pytest.fixture
def pytorch():
    return functools.partial(keel_attention.attention, backend="pytorch")


@pytest.fixture(autouse=True)
def fresh_start():
    torch.manual_seed(0)
    keel_attention.call.route.forget_routes()
