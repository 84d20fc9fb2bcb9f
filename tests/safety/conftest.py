import shutil
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fakes"))
from fake_gpu import FakeGpu


@pytest.fixture
def untested(tmp_path):
    """One sound sm_120 card, which Keel has never seen."""
    return FakeGpu(tmp_path)


@pytest.fixture(scope="session")
def first_start(tmp_path_factory):
    machine = FakeGpu(tmp_path_factory.mktemp("first-start"))
    assert machine.cli("selftest").returncode == 0
    return machine


@pytest.fixture
def gpu(untested, first_start):
    """The same card, with its passed self-test stored."""
    shutil.copytree(first_start.home, untested.home)
    return untested


@pytest.fixture(scope="session")
def kernels(first_start):
    return list(first_start.device()["kernels"])
