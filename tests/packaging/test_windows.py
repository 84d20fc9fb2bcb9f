"""Windows binaries under Wine, with Windows torch, in a Python laid out as ComfyUI's portable one."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from sandbox import (
    AWKWARD_NAME,
    FULL_MATRIX,
    RELEASE_BUILD,
    ROOT,
    TEST_PACKAGES,
    assert_passes_tests,
    assert_runs_int8,
    attention_report,
    marked,
    released_pythons,
    run,
    uv,
)

from keel_setup.toolchain import MINGW

pytestmark = pytest.mark.release
slow = pytest.mark.usefixtures("once_in_the_full_matrix")
# Wine 8 ends a process that uses WMI or CopyFile2. Python has other ways to both.
AVOID_WINE_GAPS = "import sys, _winapi; sys.modules['_wmi'] = None; vars(_winapi).pop('CopyFile2', None)"
# Beside python.exe. Wine's own runtime lacks parts that numpy calls, and fails now and then under torch.
MICROSOFT_RUNTIME = "ucrtbase,vcruntime140,vcruntime140_1,msvcp140,msvcp140_atomic_wait,concrt140"


@pytest.fixture(scope="module")
def wine(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WINEPREFIX", str(tmp_path_factory.mktemp("wine")))
        patch.setenv("WINEDEBUG", "-all")
        patch.setenv("LC_ALL", "C.UTF-8")
        # Each stat asks the mount manager for the volume's serial number, which triples its time.
        patch.setenv("WINEDLLOVERRIDES", f"{MICROSOFT_RUNTIME}=n,b;winedbg.exe,mscoree,mshtml,mountmgr.sys=d")
        # Wine 8 lacks the NUMA calls by which torch's OpenMP pins threads.
        patch.setenv("KMP_AFFINITY", "disabled")
        # Linux grants AMX only to a process that asks. Windows' torch does not, so its bfloat16 products would crash.
        patch.setenv("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
        run("wine", "winecfg", "-v", "win10")
        yield "wine"
        run("wineserver", "--wait")


@pytest.fixture(scope="module", params=released_pythons(".pyd"))
def python(request, wine, tmp_path_factory):
    """The command that starts it. Its ._pth file makes it ignore PYTHONPATH, the working folder and a script's."""
    version = request.param
    folder = tmp_path_factory.mktemp("portable") / AWKWARD_NAME / "python_embeded"
    left_out = shutil.ignore_patterns("include", "libs", "lib")
    shutil.copytree(RELEASE_BUILD / f"python-windows-{version}", folder, ignore=left_out)
    (folder / "sitecustomize.py").write_text(AVOID_WINE_GAPS)
    (folder / f"python{version.replace('.', '')}._pth").write_text(".\nDLLs\nLib\nimport site\n")
    target = ("--python-platform=windows", f"--python-version={version}", "--target", folder / "Lib/site-packages")
    uv("pip", "install", *target, "torch", *TEST_PACKAGES)
    return wine, folder / "python.exe"


@pytest.fixture
def once_in_the_full_matrix(python):
    if not FULL_MATRIX or not python[1].with_name("python313.dll").exists():
        pytest.skip("only with KEEL_TEST_RELEASE=full, and on the Python of ComfyUI's portable build")


def assert_same_results_as_linux(python, folder):
    windows, linux = attention_report(*python, folder=folder), attention_report(sys.executable, folder=ROOT)
    assert_runs_int8(windows)
    for backend in ("int8", "precise"):
        assert windows[backend]["digest"] == linux[backend]["digest"]


def assert_passes_windows_tests(python, folder, selection):
    run(ROOT / "build/tools/cmake/data/bin/cmake", "--build", RELEASE_BUILD / "windows", "--target", "tests/fakes/all")
    fakes = f"Z:{RELEASE_BUILD}/windows/fake_gpu"
    # A process and Wine's server take turns on each file operation, which is much quicker if both start on one core.
    run("wineserver", "--wait")
    pinned = ("taskset", "--cpu-list", min(os.sched_getaffinity(0)), *python)
    assert_passes_tests(*pinned, plugin=folder, selection=selection, KEEL_FAKE_GPU_LIBRARIES=fakes, COMFYUI_PATH="")


def test_the_report_finds_no_driver(python, plugin):
    report = json.loads(run(*python, plugin / "keel.py", "report", "--json"))
    assert (report["devices"], report["problems"]) == ([], [])
    assert "nvcuda.dll" in report["driver"]["absence"]


def test_the_installer_accepts_the_archive(python, plugin):
    assert "up to date" in run(*python, "install.py", cwd=plugin)


def test_a_clone_gets_its_binary_with_nothing_installed_and_gives_linuxs_results(python, published, tmp_path):
    clone = tmp_path / AWKWARD_NAME / "custom_nodes/keel"
    run("git", "clone", "--config", "core.autocrlf=true", published, clone)
    assert "Downloading" in run(*python, "install.py", cwd=clone)
    assert_same_results_as_linux(python, clone)


def test_passes_the_tests(python, plugin):
    assert_passes_windows_tests(python, plugin, marked("windows"))


@pytest.fixture
def conda_mirror(python, server, tmp_path):
    """The address of what a build takes from conda-forge.

    Unlike Windows, Wine 8 fails a certificate that it cannot check for revocation. It also lacks a library that the
    conda client needs.
    """
    here, system = Path(__file__).parent, Path(os.environ["WINEPREFIX"], "drive_c/windows/system32")
    compiler = RELEASE_BUILD / "toolchain/bin/x86_64-w64-mingw32-g++"
    run(compiler, "-shared", "-static", here / "process_prng.cpp", "-o", system / "bcryptprimitives.dll")
    version = run(*python, "--version").split()[1].rpartition(".")[0]
    mirror = (sys.executable, here / "conda_mirror.py", ROOT / "build/rattler", tmp_path / "served/conda-forge")
    run(*mirror, "linux-64", *MINGW, "nlohmann_json")
    run(*mirror, "win-64", "spdlog", f"python={version}", "python-gil")
    return server


@slow
def test_passes_the_unmarked_tests_too(python, plugin):
    assert_passes_windows_tests(python, plugin, ["attention", "safety", "-m", "not windows and not once"])


@slow
def test_a_clone_with_no_release_builds_with_nothing_installed(python, published, conda_mirror, tmp_path):
    shutil.rmtree(tmp_path / "served/owner/keel/releases")
    clone = tmp_path / AWKWARD_NAME / "custom_nodes/keel"
    run("git", "clone", "--config", "core.autocrlf=true", published, clone)
    output = run(*python, "install.py", cwd=clone, CONDA_CHANNEL_ALIAS=conda_mirror)
    assert "has no release" in output and "NVRTC from PyPI" in output, output
    assert run("git", "status", "--porcelain", cwd=clone) == ""
    assert_same_results_as_linux(python, clone)

    (module,) = clone.glob("keel_attention/*.pyd")
    machine_code = "machine_code/test_machine_code.py"
    assert "skipped" not in run(
        sys.executable, "-m", "pytest", machine_code, cwd=ROOT / "tests", KEEL_TEST_BINARY=module
    )

    for folder in ("tests", "benchmarks"):  # As in the archive, to which the next step adds them.
        shutil.rmtree(clone / folder)
    assert_passes_windows_tests(python, clone, marked("windows"))
