import os
import sys
from pathlib import Path

import pytest

# Last, so that `import nodes` finds ComfyUI's module and not the plugin's package.
sys.path.append(str(Path(__file__).resolve().parents[1]))


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Tests never read or write the user's own state."""
    os.environ["KEEL_HOME"] = str(tmp_path_factory.mktemp("keel-home"))
