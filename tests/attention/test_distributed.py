"""docs/split_keys.py, on two real processes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).resolve().parents[2] / "docs/split_keys.py"


@pytest.mark.skipif(sys.platform == "win32" or not torch.distributed.is_available(), reason="needs gloo on loopback")
@pytest.mark.skipif(not EXAMPLE.is_file(), reason="needs a checkout")
def test_two_processes_with_half_the_keys_each_give_the_whole(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parents[1]))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600, check=False)
    assert run.returncode == 0, run.stderr
    errors = [float(percent) for percent in re.findall(r"by ([\d.]+)%", run.stdout)]
    assert len(errors) == 2
    assert all(0.5 < error < 1.9 for error in errors)
