"""Each way to install Keel, outside the checkout and in a new environment."""

import json
import os
import sys

import pytest
from sandbox import (
    DIST,
    MODULE_NAME,
    ROOT,
    assert_passes_tests,
    assert_runs_int8,
    attention_report,
    commit,
    needs_release,
    new_python,
    run,
    uv,
)

pytestmark = needs_release


@pytest.fixture
def python(tmp_path):
    return new_python(tmp_path / "environment", "torch")


@pytest.fixture
def repository(checkout, monkeypatch):
    """Builds from it take the checkout's kernels, which saves minutes."""
    run("git", "init", "-q", cwd=checkout)
    commit(checkout)
    monkeypatch.setenv("CMAKE_ARGS", f"'-DKEEL_IMAGES={ROOT}/build/images'")
    return checkout


def assert_installed(python):
    report = attention_report(python)
    assert report["file"].startswith(str(python.parents[1]))
    assert_runs_int8(report)
    assert json.loads(run(python, "-m", "keel_attention", "report", "--json", cwd="/"))["problems"] == []


def test_wheel(python):
    run(python, "-m", "pip", "install", "--no-index", "--find-links", DIST, "keel-attention")
    assert_installed(python)


def test_archive(python, plugin):
    assert_runs_int8(attention_report(python, folder=plugin))


@pytest.mark.skipif(not os.environ.get("COMFYUI_PATH"), reason="needs a real ComfyUI: set COMFYUI_PATH")
def test_archive_in_a_real_comfyui(plugin):
    assert_passes_tests(sys.executable, plugin=plugin, selection=["host/test_real_server.py"])


def test_git_url(python, repository):
    # uv's pip fills the isolated build environment from its cache, where pip would unpack torch once more.
    uv("pip", "install", "--python", python, f"git+{repository.as_uri()}")
    assert_installed(python)


def test_clone_as_the_manager_installs_it(python, repository, tmp_path):
    clone = tmp_path / "Comfy UI/custom_nodes/keel"
    module = clone / "keel_attention" / MODULE_NAME
    run("git", "clone", repository, clone)
    packages = uv("pip", "freeze", "--python", python)

    def install():
        return run(python, "install.py", cwd=clone, COMFYUI_PATH=clone.parents[1])

    install()
    assert_runs_int8(attention_report(python, folder=clone))
    assert uv("pip", "freeze", "--python", python) == packages
    assert run("git", "status", "--porcelain", cwd=clone) == ""

    first = module.stat().st_mtime_ns
    assert "up to date" in install()
    assert module.stat().st_mtime_ns == first

    (repository / "native/newer.h").write_text("#pragma once\n")
    commit(repository)
    run("git", "pull", cwd=clone)
    install()
    assert module.stat().st_mtime_ns != first
    assert_runs_int8(attention_report(python, folder=clone))
