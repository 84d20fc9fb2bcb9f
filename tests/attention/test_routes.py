"""The route of a call."""

import gc
import weakref

import pytest
import torch
from judge import noise

from keel_attention import Sparse, attend, attention, audit
from keel_attention.call import route

pytestmark = [pytest.mark.windows, pytest.mark.oldest_torch]


def test_a_call_tells_its_backend_and_why():
    with audit() as calls:
        attention(*noise(queries=8, keys=9))
        attention(*noise(queries=8, keys=9), backend="precise")
        attend(*noise(queries=8, keys=9, dtype=torch.float64), backend="int8")
        attend(*noise(queries=8, keys=9), backend="pytorch")
    assert [(call.backend, call.kernel, call.fallback_reason, call.refused) for call in calls] == [
        ("pytorch", None, "PyTorch is the fast path on the CPU", False),
        ("precise", "reference", None, False),
        ("pytorch", None, "float64 has no INT8 kernel", True),
        ("pytorch", None, None, False),
    ]
    assert calls[0].shape._asdict() == {"batch": 1, "heads": 2, "kv_heads": 2, "queries": 8, "keys": 9, "dim": 128}


def test_a_full_cache_gives_up_only_its_oldest_route(monkeypatch):
    monkeypatch.setattr(route, "_MOST_ROUTES", 3)
    for keys in range(1, 6):
        attention(*noise(queries=8, keys=keys))
    assert [kept.call.shape.keys for kept in route.known.values()] == [3, 4, 5]


def test_one_route_serves_every_tolerance():
    for sparse in (Sparse(tolerance=0.05), Sparse(tolerance=0.1), Sparse(density=0.2)):
        attention(*noise(queries=8, keys=8), backend="int8", sparse=sparse)
    assert len(route.known) == 1


def test_a_repeated_call_keeps_its_route_and_the_route_keeps_no_tensor():
    seen = []
    for _ in range(2):
        tensors = [*noise(queries=8, keys=8), torch.ones(8, dtype=torch.bool)]
        attention(*tensors[:3], attn_mask=tensors[3], backend="int8")
        seen += route.known.values()
        references = list(map(weakref.ref, tensors))
        del tensors
        gc.collect()
        assert all(reference() is None for reference in references)
    first, second = seen
    assert first is second


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("is_causal", True, 1), ("scale", 1, True), ("scratch_limit", 1, 1.0)]
)
def test_a_bad_option_is_refused_after_a_good_one_that_equals_it(name, good, bad):
    qkv = noise(queries=8, keys=8)
    attention(*qkv, **{name: good})
    with pytest.raises(TypeError, match=name):
        attention(*qkv, **{name: bad})
