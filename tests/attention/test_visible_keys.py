"""`auto` keeps a call on PyTorch if its mask leaves fewer than 1,024 keys, whatever the size of K."""

import pytest
import torch
from judge import additive, noise

from keel_attention import attention, audit, native
from keel_attention.call import layouts, size_rule
from keel_attention.safety import gate

ROWS = 2048
key_index = torch.arange(ROWS)
BAND = (key_index - key_index[:, None]).abs()


@pytest.fixture
def backend(device, monkeypatch, tmp_path):
    """The one that `auto` runs under a mask, on a card whose timings say that INT8 is always faster."""
    monkeypatch.setenv("KEEL_HOME", str(tmp_path))
    if device == "cpu":
        monkeypatch.setattr(layouts, "gpu_index", lambda _: 0)
        monkeypatch.setattr(native, "card", lambda _: native.load().Card(120, 36, 2_572_000, 101_376))
        monkeypatch.setattr(gate, "refusal", lambda *_: None)
    sizes = (1024, 4096, 16_384, 65_536)
    size_rule.store(0, "portable_128", [(8, 128, n, m, n * m * 1e-8, n * m * 2e-7) for n in sizes for m in sizes])

    def run(mask, **options):
        q, k, v = noise(batch=len(mask) if mask.ndim == 4 else 1, heads=2, queries=ROWS, keys=ROWS, device=device)
        with audit() as calls:
            attention(q, k, v, attn_mask=mask.to(device), **options)
        return calls[0].backend

    yield run
    size_rule.rule.cache_clear()


@pytest.mark.parametrize("form", [torch.clone, additive, lambda keep: additive(keep, fill=-1e4)])
def test_the_floor_follows_each_calls_own_mask(backend, form):
    assert [backend(form(key_index < count)) for count in (1024, 1023, 77, ROWS)] == [
        "int8",
        "pytorch",
        "pytorch",
        "int8",
    ]


def test_one_short_batch_entry_is_enough_but_an_empty_one_is_not(backend):
    assert backend(key_index < torch.tensor([ROWS, 300]).view(2, 1, 1, 1)) == "pytorch"
    assert backend(key_index < torch.tensor([ROWS, 0]).view(2, 1, 1, 1)) == "int8"


def test_a_mask_that_differs_between_queries(backend):
    assert [backend(BAND < 200), backend(BAND < 1100)] == ["pytorch", "int8"]


def test_int8_that_was_asked_for_has_no_floor(backend):
    assert backend(key_index < 77, backend="int8") == "int8"


@pytest.mark.parametrize(("capability", "expected"), [(120, "pytorch"), (75, "int8")])
def test_a_slow_mask_goes_to_pytorch_only_where_that_has_a_bfloat16_kernel(
    backend, monkeypatch, device, capability, expected
):
    if device == "cuda":
        pytest.skip("pretends to be other cards")
    monkeypatch.setattr(
        native, "card", lambda _: native.load().Card(capability, 36, 2_572_000, 65_536 if capability == 75 else 101_376)
    )
    assert backend(additive(BAND < 1100)) == expected
