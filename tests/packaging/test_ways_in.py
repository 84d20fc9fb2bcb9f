"""Each way to install Keel, outside the checkout and in a new environment."""

import json
import os
import sys

import pytest
from sandbox import (
    AWKWARD_NAME,
    DIST,
    MODULE_NAME,
    NO_TOOLCHAIN,
    OLDEST_TORCH,
    RELEASE_BUILD,
    ROOT,
    assert_passes_tests,
    assert_runs_int8,
    attention_report,
    commit,
    new_python,
    released_pythons,
    run,
    uv,
)

sys.path.insert(0, str(ROOT / "tests/fakes"))
from fake_gpu import FakeGpu, card

pytestmark = pytest.mark.release


@pytest.fixture
def python(tmp_path):
    """With a torch that the other tests have downloaded, and that an install must not update."""
    return new_python(tmp_path / "environment", f"torch=={OLDEST_TORCH}")


@pytest.fixture
def repository(checkout):
    run("git", "init", "-q", cwd=checkout)
    commit(checkout)
    return checkout


def assert_installed(python):
    report = attention_report(python)
    assert report["file"].startswith(str(python.parents[1]))
    assert report["torch"].startswith(OLDEST_TORCH)
    assert_runs_int8(report)
    assert json.loads(run(python, "-m", "keel_attention", "report", "--json", cwd="/"))["problems"] == []


@pytest.mark.parametrize("version", released_pythons(".so"))
def test_wheel(version, tmp_path):
    base = RELEASE_BUILD / f"python-linux-{version}/bin/python"
    python = new_python(tmp_path / "environment", f"torch=={OLDEST_TORCH}", base=base)
    uv("pip", "install", "--python", python, "--no-index", "--find-links", DIST, "keel-attention")
    assert_installed(python)


def test_archive_as_it_is_and_through_pip(python, plugin):
    assert_runs_int8(attention_report(python, folder=plugin))
    uv("pip", "install", "--python", python, plugin)
    assert_installed(python)


@pytest.mark.skipif(not os.environ.get("COMFYUI_PATH"), reason="needs a real ComfyUI: set COMFYUI_PATH")
def test_archive_in_a_real_comfyui(plugin):
    assert_passes_tests(sys.executable, plugin=plugin, selection=["host/test_real_server.py"])


def test_git_url_takes_the_released_binary(python, published):
    uv("pip", "install", "--python", python, "pip")
    run(python, "-m", "pip", "install", f"git+{published}", CXX="no-such-compiler", CMAKE_ARGS="--no-such-option")
    assert_installed(python)
    (module,) = python.parents[1].glob("lib/*/site-packages/keel_attention/_native*.so")
    assert module.read_bytes() == (DIST / MODULE_NAME).read_bytes()


def test_git_url_builds_where_nothing_is_released(python, repository):
    images = f"'-DKEEL_IMAGES={ROOT}/build/images'"  # which saves minutes
    uv("pip", "install", "--python", python, f"git+{repository.as_uri()}", CMAKE_ARGS=images)
    assert_installed(python)


def test_a_conda_server_without_the_packages_is_named(server, tmp_path):
    script = (sys.executable, ROOT / "keel_setup/conda_install.py", ROOT / "build/rattler")
    output = run(*script, tmp_path / "prefix", "linux-64", "spdlog", status=1, CONDA_CHANNEL_ALIAS=server)
    assert server in output and "Traceback" not in output


def test_clone_as_the_manager_installs_it_with_no_toolchain_and_no_pip(python, repository, tmp_path):
    clone = tmp_path / AWKWARD_NAME / "custom_nodes/keel"
    module = clone / "keel_attention" / MODULE_NAME
    run("git", "clone", repository, clone)
    packages = uv("pip", "freeze", "--python", python)

    def install():
        settings = {"COMFYUI_PATH": clone.parents[1], "CMAKE_ARGS": "-DKEEL_CUDA_ARCHITECTURES=86", **NO_TOOLCHAIN}
        return run(python, "install.py", cwd=clone, **settings)

    output = install()
    assert "nvcc from PyPI" in output and "gxx_impl" in output
    assert_runs_int8(attention_report(python, folder=clone))
    assert uv("pip", "freeze", "--python", python) == packages
    assert run("git", "status", "--porcelain", cwd=clone) == ""

    gpu = FakeGpu(tmp_path)
    gpu.fit(card("RTX 3080", 86), card("RTX 4090", 89), card("RTX 5090", 120), card("A100", 80))
    report = json.loads(run(python, clone / "keel.py", "report", "--json", **gpu.env))
    left_out = ["KEEL_CUDA_ARCHITECTURES" in device["verdict"]["text"] for device in report["devices"]]
    assert left_out == [False, False, True, True]

    first = module.stat().st_mtime_ns
    assert "up to date" in install()
    assert module.stat().st_mtime_ns == first

    (repository / "native/newer.h").write_text("#pragma once\n")
    commit(repository)
    run("git", "pull", cwd=clone)
    install()
    assert module.stat().st_mtime_ns != first
    assert_runs_int8(attention_report(python, folder=clone))
