"""One released binary, unchanged, under other versions of torch."""

import sys

import pytest
from sandbox import (
    FULL_MATRIX,
    OLDEST_TORCH,
    ROOT,
    TEST_PACKAGES,
    assert_falls_back,
    assert_passes_tests,
    attention_report,
    marked,
    new_python,
)

pytestmark = pytest.mark.release
ENVIRONMENT = {"KEEL_FAKE_GPU_LIBRARIES": ROOT / "build/fake_gpu", "COMFYUI_PATH": ""}


def test_the_oldest_passes_the_tests(plugin, tmp_path):
    # torch 2.9's compiler imports setuptools, but asks for it only from Python 3.12 on.
    packages = (f"torch=={OLDEST_TORCH}", "setuptools", "diffusers", "transformers", "accelerate", *TEST_PACKAGES)
    python = new_python(tmp_path / "environment", *packages)
    everything = ["attention", "host", "integrations", "safety", "-m", "not once"]
    selection = everything if FULL_MATRIX else marked("oldest_torch")
    assert_passes_tests(python, plugin=plugin, selection=selection, **ENVIRONMENT)


def test_this_one_runs_the_operator(plugin):
    """The checkout's binary has passed every test on this torch. The released one has other headers in it."""
    assert_passes_tests(sys.executable, plugin=plugin, selection=marked("oldest_torch", "windows"), **ENVIRONMENT)


def test_an_older_torch_gets_pytorch_attention_and_the_version_needed(plugin, tmp_path):
    python = new_python(tmp_path / "environment", "torch==2.8.0")
    assert_falls_back(attention_report(python, folder=plugin), "2.9")
