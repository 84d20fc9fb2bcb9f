import os
import sys
from pathlib import Path

import pytest

# Last, so that `import nodes` finds ComfyUI's module and not the plugin's package.
sys.path.append(str(Path(__file__).resolve().parents[1]))

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers fill the cores between them.
    os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """None with a GPU, since some tests fill it. Otherwise few, since each takes gigabytes."""
    import torch

    return 0 if torch.cuda.is_available() else min(os.cpu_count() or 1, 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("release") and not os.environ.get("KEEL_TEST_RELEASE"):
        pytest.skip("run `python -m release`, then set KEEL_TEST_RELEASE=1")


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Tests never read or write the user's own state."""
    os.environ["KEEL_HOME"] = str(tmp_path_factory.mktemp("keel-home"))
