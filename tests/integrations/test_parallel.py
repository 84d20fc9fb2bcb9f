"""`parallel.attention` on real processes, against one process's `attention` on all the rows."""

import itertools
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import keel_attention
from keel_attention import Sparse, attention, audit, cancellable, parallel
from keel_attention.bench.inputs import make, reference, relative_error, worst_row_error
from keel_attention.errors import Unsupported
from keel_attention.parallel import RankFailed, schedule

ONE_HEAD_A_STEP = 0  # As an exchange_limit.


def rows_of(heads=4, key_heads=None, queries=150, keys=300, batch=2, dtype=torch.bfloat16):
    sizes = [(heads, queries), (key_heads or heads, keys), (key_heads or heads, keys)]
    return [torch.randn(batch, rows, count, 64).to(dtype).transpose(1, 2) for count, rows in sizes]


def cut(tensor, weights, axis=2):
    """Into shares of about those proportions."""
    ends = [tensor.shape[axis] * part // sum(weights) for part in itertools.accumulate(weights)]
    return tensor.tensor_split(ends[:-1], axis)


def calls_for(weights, q, k, v, **options):
    shares = zip(cut(q, weights), cut(k, weights), cut(v, weights), strict=True)
    return [{"q": q, "k": k, "v": v, "backend": "int8", **options} for q, k, v in shares]


def on(device, call):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in call.items()}


def own_call(rank, calls, device="cpu"):
    with torch.inference_mode():
        result = parallel.attention(**on(device, calls[rank]))
    return [x.cpu() for x in result] if isinstance(result, tuple) else result.cpu()


def in_one_process(device, q, k, v, **options):
    return attention(**on(device, {"q": q, "k": k, "v": v, "backend": "int8", **options}))


def assert_same(shares, whole):
    """A GPU splits the keys by how many heads a call has, and so rounds differently. The CPU gives the same bits."""
    joined = torch.cat(shares, 2)
    if whole.is_cuda:
        assert relative_error(joined, whole.cpu()) <= 0.019
        assert worst_row_error(joined, whole.cpu()) <= 4 * 0.019
    else:
        torch.testing.assert_close(joined, whole, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [ONE_HEAD_A_STEP, 1 << 30])
@pytest.mark.parametrize(
    ("weights", "heads", "key_heads"),
    [
        pytest.param((1, 1), 4, 4, id="2 even"),
        pytest.param((1, 6), 7, 7, id="2 uneven, undivided heads"),
        pytest.param((1, 1), 6, 3, id="2, a key head on both"),
        pytest.param((3, 1, 7), 8, 8, id="3 uneven, undivided heads"),
        pytest.param((2, 0, 1), 8, 2, id="3, grouped heads, one without rows"),
        pytest.param((1, 1, 1, 1), 8, 4, id="4, grouped heads"),
        pytest.param((5, 1, 2, 3), 3, 3, id="4 uneven, one without heads"),
        pytest.param((1, 2, 3, 4), 6, 1, id="4, one key head"),
    ],
)
def test_the_shares_join_into_the_one_process_result(processes, device, weights, heads, key_heads, limit):
    qkv = rows_of(heads, key_heads)
    calls = calls_for(weights, *qkv, exchange_limit=limit)
    shares = processes.run(len(weights), own_call, calls, device, device=device)
    assert [share.shape for share in shares] == [call["q"].shape for call in calls]
    assert_same(shares, in_one_process(device, *qkv))
    assert relative_error(torch.cat(shares, 2), reference(*qkv)[0]) <= 0.019


@pytest.mark.parametrize("heads", range(1, 13))
def test_every_head_is_dealt_once_with_its_key_head_and_evenly(heads):
    key_head_counts = [count for count in range(1, heads + 1) if heads % count == 0]
    for key_heads, ranks, most in itertools.product(key_head_counts, range(1, 9), (1, 2, 3, 12)):
        by_rank = list(zip(*schedule.deal(heads, key_heads, ranks, most), strict=True))
        groups = [group for own in by_rank for group in own if group.heads]
        pairs = [
            (head, group.key_heads[index * len(group.key_heads) // len(group.heads)])
            for group in groups
            for index, head in enumerate(group.heads)
        ]
        assert pairs == [(head, head // (heads // key_heads)) for head in range(heads)]
        assert all(len(g.heads) % len(g.key_heads) == 0 and len(g.key_heads) <= most for g in groups)
        assert max(sum(len(group.heads) for group in own) for own in by_rank) == -(-heads // ranks)


@pytest.mark.parametrize("covers", ["own keys", "all keys"])
@pytest.mark.parametrize(("shape", "additive"), [((300,), False), ((2, 1, 1, 300), False), ((1, 6, 1, 300), True)])
def test_key_masks(processes, device, shape, additive, covers):
    weights, (q, k, v), keep = (3, 1, 2), rows_of(6, 2), torch.rand(shape) < 0.7
    keep[..., 150:200] = False  # All of rank 1's, which may then hold anything.
    k[:, :, 150:200] = torch.nan
    mask = torch.randn(shape).masked_fill(~keep, -torch.inf) if additive else keep
    calls = calls_for(weights, q, k, v, exchange_limit=ONE_HEAD_A_STEP)
    for call, own in zip(calls, cut(mask, weights, -1), strict=True):
        call["attn_mask"] = own if covers == "own keys" else mask
    shares = processes.run(3, own_call, calls, device, device=device)
    assert_same(shares, in_one_process(device, q, k, v, attn_mask=mask))


@pytest.mark.oldest_torch
def test_a_mask_may_broadcast_on_one_rank_and_not_on_another(processes):
    qkv, keep = rows_of(), torch.rand(2, 4, 1, 300) < 0.5
    keep[..., :150] = True
    calls = calls_for((1, 1), *qkv)
    calls[0]["attn_mask"], calls[1]["attn_mask"] = torch.ones(1, dtype=torch.bool), keep[..., 150:]
    assert_same(processes.run(2, own_call, calls), in_one_process("cpu", *qkv, attn_mask=keep))


@pytest.mark.parametrize("backend", ["int8", "precise", "pytorch"])
def test_causal_scale_and_lse_count_the_joined_rows(processes, device, backend):
    qkv = rows_of(5, queries=300, dtype=torch.float16)
    options = {"backend": backend, "is_causal": True, "scale": 0.1, "return_lse": True}
    calls = calls_for((2, 3, 1), *qkv, exchange_limit=ONE_HEAD_A_STEP, **options)
    shares, lses = zip(*processes.run(3, own_call, calls, device, device=device), strict=True)
    whole, lse = in_one_process(device, *qkv, **options)
    assert_same(shares, whole)
    torch.testing.assert_close(torch.cat(lses, 2), lse.cpu(), rtol=0, atol=0.01)


def test_queries_and_keys_may_be_shared_out_differently(processes):
    qkv = rows_of()
    calls = calls_for((1, 4), *qkv)
    calls[0].update(k=qkv[1], v=qkv[2])
    calls[1].update(k=qkv[1][:, :, :0], v=qkv[2][:, :, :0])
    assert_same(processes.run(2, own_call, calls), in_one_process("cpu", *qkv))


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys"])
def test_empty_calls(processes, empty):
    qkv = rows_of(**{empty: 0})
    assert_same(processes.run(2, own_call, calls_for((1, 1), *qkv)), in_one_process("cpu", *qkv))


def into_q(rank, calls):
    q = calls[rank]["q"]
    assert parallel.attention(**calls[rank], out=q) is q
    return q


@pytest.mark.oldest_torch
def test_out_may_be_q(processes):
    qkv = rows_of(7)
    shares = processes.run(2, into_q, calls_for((2, 1), *qkv, exchange_limit=ONE_HEAD_A_STEP))
    assert_same(shares, in_one_process("cpu", *qkv))


def under_autocast(rank, calls):
    with torch.autocast("cpu", torch.bfloat16):
        return own_call(rank, calls)


@pytest.mark.oldest_torch
def test_autocast(processes):
    qkv = rows_of(dtype=torch.float32)
    shares = processes.run(2, under_autocast, calls_for((1, 1), *qkv))
    assert_same(shares, in_one_process("cpu", *(x.bfloat16() for x in qkv)))


def in_a_group_of_odd_ranks(rank, calls):
    group = dist.new_group([1, 3])
    try:
        return parallel.attention(**calls[rank // 2], group=group)
    except ValueError as error:
        return str(error)


def test_a_group_of_some_ranks(processes):
    qkv = rows_of()
    results = processes.run(4, in_a_group_of_odd_ranks, calls_for((1, 2), *qkv))
    assert_same(results[1::2], in_one_process("cpu", *qkv))
    assert results[::2] == 2 * ["this process is not a member of group"]


def audited_on_rank_0(rank, calls, device):
    if rank:
        return own_call(rank, calls, device), None
    with audit() as entries:
        share = own_call(rank, calls, device)
    (entry,) = entries
    return share, (entry.shape, entry.reason, entry.density, entry.error, entry.head_errors)


def test_sparse_and_its_audit(processes, device):
    qkv = make("video", 4200, 4200, heads=3, dim=64)
    options = {"sparse": Sparse(tolerance=0.05, exact_rows=[(1300, 1500)]), "attn_mask": torch.arange(4200) < 4150}
    calls = calls_for((1, 2), *qkv, exchange_limit=ONE_HEAD_A_STEP, **options)
    shares, figures = zip(*processes.run(2, audited_on_rank_0, calls, device, device=device), strict=True)
    with audit() as entries:
        whole = in_one_process(device, *qkv, **options)
    assert_same(shares, whole)
    shape, reason, density, error, head_errors = figures[0]
    assert (shape, reason) == (entries[0].shape, None)
    assert density < 0.9
    assert density == pytest.approx(entries[0].density, rel=1e-3)

    # Each step attended to one head, and a call's estimates rest on more rows the fewer heads it has.
    with audit() as steps:
        for head in range(3):
            in_one_process(device, *(x[:, [head]] for x in qkv), **options)
    expected = [step.error for step in steps]
    assert [error, *head_errors] == pytest.approx([math.hypot(*expected) / math.sqrt(3), *expected], rel=1e-3)


def test_the_audit_says_why_a_sparse_call_ran_dense(processes):
    qkv, sparse = rows_of(), Sparse(density=0.1)
    (_, figures), _ = processes.run(2, audited_on_rank_0, calls_for((1, 1), *qkv, sparse=sparse), "cpu")
    with audit() as entries:
        in_one_process("cpu", *qkv, sparse=sparse)
    assert entries[0].reason
    assert figures == (entries[0].shape, entries[0].reason, 1.0, 0.0, 8 * [0.0])


def watched(rank, calls):
    """The order of exchanges and attention, and the bytes of all the memory that the exchanges used."""
    events, buffers = [], {}
    real_exchange, real_attention = dist.all_to_all_single, keel_attention.call.dispatch.run

    def exchange(target, source, *arguments, **options):
        buffers.update({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in (target, source)})
        work = real_exchange(target, source, *arguments, **options)
        events.append(1)
        return mock.Mock(wait=lambda: (work.wait(), events.append(-1)))

    def attend(*arguments, **options):
        in_flight.append(sum(events))
        return real_attention(*arguments, **options)

    in_flight = []
    with mock.patch.object(dist, "all_to_all_single", exchange), mock.patch("keel_attention.call.dispatch.run", attend):
        share = own_call(rank, calls)
    return share, in_flight, sum(buffers.values())


def test_the_exchange_stays_in_the_lowest_limit_and_overlaps_attention(processes):
    qkv, limit = rows_of(16, queries=300), 2_200_000  # Two heads take 2.05 MB.
    calls = calls_for((1, 2), *qkv)
    calls[1]["exchange_limit"] = limit
    shares, in_flight, sizes = zip(*processes.run(2, watched, calls), strict=True)
    assert_same(shares, in_one_process("cpu", *qkv))
    assert all(limit / 2 < size <= limit for size in sizes)
    assert in_flight == 2 * ([3, 4, 4, 1],)  # The next step's q, k and v, and the last step's output.


def error_and_then_a_sound_call(rank, calls, sound_calls, cancelled_rank=None):
    def check():
        if rank == cancelled_rank:
            raise KeyboardInterrupt("cancelled")

    with pytest.raises((Exception, KeyboardInterrupt)) as raised, cancellable(check):
        parallel.attention(**calls[rank])
    return (raised.type, str(raised.value)), own_call(rank, sound_calls)


def errors_of(processes, change, cancelled_rank=None, **options):
    """Each of three ranks' errors when rank 1's call is changed. They must be in step afterwards."""
    qkv = rows_of(6, queries=30, keys=60)
    sound = calls_for((1, 1, 1), *qkv)
    calls = calls_for((1, 1, 1), *qkv, exchange_limit=ONE_HEAD_A_STEP, **options)
    calls[1].update(change(calls[1]))
    errors, shares = zip(*processes.run(3, error_and_then_a_sound_call, calls, sound, cancelled_rank), strict=True)
    assert_same(shares, in_one_process("cpu", *qkv))
    return errors


def each_of_qkv(change):
    return lambda call: {name: change(call[name]) for name in "qkv"}


DISAGREEMENTS = {
    "the batch": each_of_qkv(lambda x: x[:1]),
    "the heads": each_of_qkv(lambda x: x[:, :3]),
    "the head sizes": each_of_qkv(lambda x: x[..., :32]),
    "the dtypes": each_of_qkv(torch.Tensor.half),
    "attn_mask": lambda _: {"attn_mask": torch.ones(20, dtype=torch.bool)},
    "scale": lambda _: {"scale": 0.5},
    "is_causal": lambda _: {"is_causal": True},
    "return_lse": lambda _: {"return_lse": True},
    "backend": lambda _: {"backend": "precise"},
    "sparse": lambda _: {"sparse": Sparse(density=0.5)},
}


@pytest.mark.parametrize("subject", DISAGREEMENTS)
def test_ranks_that_disagree_all_raise(processes, subject):
    for kind, message in errors_of(processes, DISAGREEMENTS[subject]):
        assert kind is ValueError
        assert message.startswith(f"the ranks disagree on {subject}")
        assert "rank 1 has" in message


def assert_rank_1_failed(errors, kind, cause):
    assert [error[0] for error in errors] == [RankFailed, kind, RankFailed]
    assert cause in errors[1][1]
    assert errors[0][1] == errors[2][1] == f"rank 1 raised {kind.__name__}: {errors[1][1]}"


@pytest.mark.parametrize(
    ("change", "kind", "cause"),
    [
        (lambda _: {"q": None}, TypeError, "q must be a torch.Tensor"),
        (each_of_qkv(lambda x: x[0]), ValueError, "[batch, heads, rows, dim]"),
        (lambda call: {"v": call["v"][:, :, 1:]}, ValueError, "v must have k's 20 rows"),
        (lambda call: {"q": call["q"].clone().requires_grad_()}, Unsupported, "no backward pass"),
        (lambda call: {"out": call["k"]}, ValueError, "out must be"),
        (lambda _: {"dropout_p": 0.1}, TypeError, "no option dropout_p"),
        (lambda _: {"exchange_limit": 1.5}, TypeError, "exchange_limit"),
        (lambda _: {"exchange_limit": -1}, ValueError, "exchange_limit"),
        (lambda _: {"attn_mask": torch.ones(10, 60, dtype=torch.bool)}, ValueError, "the same for every query"),
        (lambda _: {"attn_mask": torch.ones(21, dtype=torch.bool)}, ValueError, "20 keys or all 60, not 21"),
        (lambda _: {"kernel": "portable_128"}, Unsupported, "head size"),  # Found only once the rows are moving.
    ],
)
def test_one_ranks_error_reaches_the_others(processes, change, kind, cause):
    assert_rank_1_failed(errors_of(processes, change, attn_mask=torch.ones(60, dtype=torch.bool)), kind, cause)


@pytest.mark.oldest_torch
def test_cancelling_one_rank_between_steps_ends_the_call_on_all(processes):
    assert_rank_1_failed(errors_of(processes, lambda _: {}, cancelled_rank=1), KeyboardInterrupt, "cancelled")
