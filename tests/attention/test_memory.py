"""The planner's promises about scratch and launches, and what happens when memory runs out."""

import logging

import pytest
import torch
from judge import assert_attends, noise

from keel_attention import attend, attention, native
from keel_attention.backends.pytorch import sdpa
from keel_attention.errors import Unsupported

MIB = 1 << 20
CARDS = {
    "RTX 2060": (75, 30, 1_680_000, 65_536),
    "RTX 3060": (86, 28, 1_777_000, 101_376),
    "RTX 5060 Ti": (120, 36, 2_572_000, 101_376),
    "RTX 5090": (120, 170, 2_407_000, 101_376),
    "H100": (90, 132, 1_980_000, 232_448),
}
SHAPES = [(56, 30_000, 30_000), (56, 4_096, 58_000), (56, 512, 299_520), (56, 335_000, 335_000), (24, 4_608, 4_608)]


def plan(card, heads, queries, keys, **options):
    module = native.load()
    try:
        return module.Plan(
            module.Problem((1, heads, heads, queries, keys, 128)), module.Options(**options), module.Card(*card)
        )
    except module.Unsupported as reason:
        if "this build has no" not in str(reason):
            raise
        pytest.skip(str(reason))


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_scratch_is_within_the_limit_or_one_heads_working_set(card, shape):
    least = plan(card, *shape, scratch_limit=0)
    assert least.scratch_bytes < 128 * MIB
    for limit in (MIB, 40 * MIB, 128 * MIB, 1 << 40):
        made = plan(card, *shape, scratch_limit=limit)
        assert made.scratch_bytes <= max(limit, least.scratch_bytes)
        assert (made.kernel, made.splits) == (least.kernel, least.splits), "these decide the result's bits"
    assert plan(card, *shape).scratch_bytes <= 128 * MIB


@pytest.mark.parametrize("shape", [(56, 314_437, 314_437), (1, 128, 40_000_000)], ids=str)
def test_a_long_call_is_cut_into_quarter_seconds(shape):
    heads, queries, keys = shape
    made = plan(CARDS["RTX 5060 Ti"], *shape)
    seconds_at_60_percent_of_peak = 4 * heads * queries * keys * 128 / (0.6 * 190e12)
    assert 0.01 < seconds_at_60_percent_of_peak / made.pieces <= 0.25


def test_a_short_call_is_one_piece():
    made = plan(CARDS["RTX 5090"], 56, 30_000, 30_000)
    assert made.pieces == 1


@pytest.mark.windows
def test_a_call_too_large_to_index_is_refused_at_once():
    q = torch.zeros(1, 1, 1, 64)
    k = q.expand(1, 1, 1 << 31, 64)
    with pytest.raises(Unsupported, match=r"2\^31"):
        attention(q, k, k, backend="int8")


@pytest.mark.parametrize(("queries", "keys"), [(300, 700), (16, 20_000)])
def test_the_bits_do_not_depend_on_the_limit(int8, queries, keys):
    q, k, v = noise(heads=5, queries=queries, keys=keys)
    expected = int8(q, k, v, return_lse=True)
    for limit in (0, 500_000, 12 * MIB, 1 << 40):
        assert all(map(torch.equal, int8(q, k, v, return_lse=True, scratch_limit=limit), expected))
    assert torch.equal(int8(q, k, v), expected[0])


@pytest.fixture
def scratch_room(monkeypatch):
    """Makes torch refuse scratch of more than the given size. Returns the sizes asked for."""

    def limit_to(room):
        asked, allocate = [], torch.Tensor.new_empty

        def new_empty(tensor, size, **options):
            if tensor.dtype == torch.uint8:
                asked.append(size)
                if size > room:
                    raise torch.OutOfMemoryError("no room")
            return allocate(tensor, size, **options)

        monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
        return asked

    return limit_to


@pytest.mark.oldest_torch
@pytest.mark.windows
def test_a_failed_allocation_is_retried_smaller(scratch_room):
    q, k, v = noise(heads=8)
    expected = attention(q, k, v, backend="int8")
    asked = scratch_room(500_000)
    assert torch.equal(attention(q, k, v, backend="int8"), expected)
    assert asked[0] > 1_500_000
    assert asked == sorted(asked, reverse=True)


@pytest.mark.oldest_torch
def test_with_no_room_for_scratch_the_render_goes_on(scratch_room, caplog, monkeypatch):
    monkeypatch.setattr("keel_attention.log.logged", set())
    scratch_room(0)
    q, k, v = noise()
    with caplog.at_level(logging.WARNING, "keel"):
        assert_attends(attend(q, k, v, backend="int8"), q, k, v, bound=0.008)
    assert "not enough free memory" in caplog.text
    with pytest.raises(Unsupported, match="not enough free memory"):
        attention(q, k, v, backend="int8")


@pytest.mark.oldest_torch
def test_pytorch_is_retried_in_smaller_pieces(pytorch, monkeypatch):
    whole = sdpa.scaled_dot_product_attention

    def cramped(q, *rest, **options):
        if q.shape[1] * q.shape[2] > 60:
            raise torch.OutOfMemoryError("no room")
        return whole(q, *rest, **options)

    monkeypatch.setattr(sdpa, "scaled_dot_product_attention", cramped)
    q, k, v = noise(heads=4)
    assert_attends(pytorch(q, k, v), q, k, v, bound=0.008)


@pytest.fixture
def free_memory():
    """Leaves torch only so many more bytes of the GPU."""

    def leave(room):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])

    yield leave
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_h3_window_on_a_nearly_full_card(free_memory):
    q, k, v = noise(heads=56, queries=4096, keys=58_000, device="cuda")
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    expected = attention(q, k, v, backend="int8")
    assert torch.cuda.max_memory_allocated() - before - expected.nbytes <= 128 * MIB

    ballast = []
    free_memory(0)
    with pytest.raises(torch.OutOfMemoryError):
        while True:  # Fills the gaps in torch's cache.
            ballast.append(torch.empty(4 * MIB, dtype=torch.uint8, device="cuda"))
    with pytest.raises(torch.OutOfMemoryError):
        attention(q, k, v)
    free_memory(expected.nbytes + 50 * MIB)
    out = attention(q, k, v, backend="int8")
    free_memory(1 << 30)
    assert torch.equal(out, expected)
