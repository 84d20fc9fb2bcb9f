"""`enable` changes what none of diffusers' transformers computes, beyond rounding."""

import pytest
import torch

pytest.importorskip("diffusers")

from tiny_transformers import CLASSES, build

from keel_attention import Sparse, audit
from keel_attention.bench.inputs import relative_error
from keel_attention.diffusers import disable, enable


@pytest.fixture(params=CLASSES)
def tiny(request):
    with torch.compiler.set_stance("force_eager"):  # Some compile flex attention.
        try:
            model, run = build(request.param)
            expected = run()
        except Exception as error:  # A later diffusers has models that need an entry in tiny_transformers.OWN.
            pytest.skip(f"{request.param} does not run tiny: {error!r:.200}")
        yield model, run, expected


@pytest.mark.filterwarnings("ignore")
def test_before_and_after(tiny, caplog):
    model, run, expected = tiny
    enable(model, backend="pytorch")
    assert relative_error(run(), expected) < 1e-4
    enable(model, backend="int8", sparse=Sparse(tolerance=0.05))
    with audit() as calls:
        error = relative_error(run(), expected)
    assert 0 < error < 0.01 if calls else error == 0
    assert calls or "Keel did not run" in caplog.text or "Keel leaves" in caplog.text
    disable(model)
    assert torch.equal(run(), expected)
