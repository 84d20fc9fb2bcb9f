"""Cancelling, threads, streams, graphs and compilation."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from judge import assert_attends, noise

from keel_attention import attention, cancellable
from keel_attention.call import compiled as _registers_the_operator  # noqa: F401

pytestmark = pytest.mark.oldest_torch


class Cancelled(BaseException):
    pass


def long_call(device):
    """Seconds of work on few bytes."""
    heads, rows = (64, 300_000) if device == "cuda" else (2_000, 2_000)
    return [x.expand(-1, heads, -1, -1) for x in noise(heads=1, queries=rows, keys=rows, device=device)]


@pytest.mark.windows
@pytest.mark.parametrize("backend", ["int8", "pytorch"])
def test_a_long_call_can_be_cancelled(device, backend):
    checks = []

    def check():
        checks.append(None)
        if len(checks) == 2:
            raise Cancelled

    with cancellable(check), pytest.raises(Cancelled):
        attention(*long_call(device), backend=backend)
    q, k, v = noise(device=device)
    assert_attends(attention(q, k, v, backend=backend), q, k, v)


@pytest.mark.gpu
def test_a_long_call_keeps_two_pieces_in_flight():
    marks = []

    def check():
        marks.append(torch.cuda.current_stream().record_event())
        if len(marks) == 4:
            assert not marks[-1].query()
            assert marks[-3].query()
            raise Cancelled

    with cancellable(check), pytest.raises(Cancelled):
        attention(*long_call("cuda"), backend="int8")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["int8", "pytorch"])
def test_a_short_call_runs_on_the_current_stream_and_never_waits(backend):
    q, k, v = noise(device="cuda")
    expected = attention(q, k, v, backend=backend)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        attention(late, k, v, backend=backend)  # Fills the stream's own cache of memory.
        torch.cuda._sleep(400_000_000)
        out = attention(late.copy_(q), k, v, backend=backend)
        assert not side.query()
    side.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("form", ["plain", "grouped heads", "key mask", "few queries"])
def test_overlapping_launches_give_the_bits_of_one_head_at_a_time(int8, form):
    """The last wave is far from full, so most heads are quantised beside the first ones' attention."""
    heads, rows = (24, 4608) if int8.device == "cuda" else (9, 520)
    queries, key_heads = 150 if form == "few queries" else rows, heads // 3 if form == "grouped heads" else heads
    keep = torch.rand(rows, device=int8.device) < 0.9 if form == "key mask" else None
    calls = [noise(heads=heads, key_heads=key_heads, queries=queries, keys=rows, device=int8.device) for _ in range(3)]
    results = [int8(*call, keep, return_lse=True) for call in calls]  # Back to back, in the same scratch.
    for call, result in zip(calls, results, strict=True):
        assert all(map(torch.equal, result, int8(*call, keep, return_lse=True, scratch_limit=0)))


@pytest.mark.parametrize("backend", ["int8", "pytorch"])
def test_a_repeated_call_reads_its_own_mask(device, backend):
    q, k, v = noise(queries=40, keys=300, device=device)
    for keep in torch.rand(3, 300, device=device) < 0.5:
        expected = attention(q, k, v, attn_mask=keep.view(1, 1, 1, 300).clone(), backend=backend)
        assert torch.equal(attention(q, k, v, attn_mask=keep.expand(40, 300), backend=backend), expected)
        assert_attends(expected, q, k[:, :, keep], v[:, :, keep], bound=0.025)


@pytest.mark.windows
def test_two_threads(int8):
    calls = [noise(queries=100 + index, device=int8.device) for index in range(8)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda call: int8(*call), calls))
    assert all(torch.equal(out, int8(*call)) for out, call in zip(results, calls, strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_tensors_on_another_device_leave_the_current_one_alone():
    q, k, v = noise(device="cuda:1")
    assert_attends(attention(q, k, v, backend="int8"), q, k, v)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "rows"), [(4, 512), (24, 4608), (16, 150_000)], ids=["short", "overlapping", "long"])
def test_graph_replay_sees_new_values(heads, rows):
    inputs = noise(heads=heads, queries=rows, keys=rows, device="cuda")
    keep = torch.rand(rows, device="cuda") < 0.9
    attention(*(x[:, :, :512] for x in inputs), attn_mask=keep[:512], backend="int8")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), cancellable(lambda: pytest.fail("checked under capture")):
        out = attention(*inputs, attn_mask=keep, backend="int8")
    for x in inputs:
        x.normal_()
    keep[: rows // 2] = False
    graph.replay()
    assert torch.equal(out, attention(*inputs, attn_mask=keep, backend="int8"))


@pytest.mark.parametrize("backend", ["int8", "auto"])
def test_one_full_graph_serves_every_length(device, backend):
    def model(x, keep):
        q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
        out, lse = attention(q, k, v, attn_mask=keep, backend=backend, return_lse=True)
        return out.transpose(1, 2).flatten(2) * 2, lse

    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" and shutil.which("cc") else "aot_eager"
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=compiler)
    for rows in (256, 300):
        x, keep = torch.randn(1, rows, 3, 2, 64, device=device), torch.rand(rows, device=device) < 0.9
        with torch.compiler.set_stance("fail_on_recompile" if rows == 300 else "default"):
            assert all(map(torch.equal, compiled(x, keep), model(x, keep)))


def test_compiled_calls_that_need_gradients_get_them():
    q, k, v = (x.requires_grad_() for x in noise(queries=40, keys=50, dtype=torch.float32))
    torch.compiler.reset()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(run(q, k, v).square().sum(), q) for run in (compiled, attention)))


@pytest.mark.windows
@pytest.mark.parametrize("backend", ["int8", "pytorch"])
@pytest.mark.parametrize("lse", [False, True])
def test_opcheck(device, backend, lse):
    q, k, v = noise(queries=20, keys=30, device=device)
    results = torch.library.opcheck(
        torch.ops.keel.attention, (q, k, v, None, 0.1, False, lse, 1 << 20, backend, None, False)
    )
    assert set(results.values()) == {"SUCCESS"}
