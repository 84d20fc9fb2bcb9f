import sys

import pytest
import torch
from processes import Processes

from keel_attention import log

NEEDS_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def processes():
    if sys.platform != "linux" or not torch.distributed.is_available():
        pytest.skip("needs gloo on loopback")
    with Processes(4) as started:
        yield started


@pytest.fixture(autouse=True)
def unwarned_and_seeded():
    log.logged.clear()
    torch.manual_seed(0)
