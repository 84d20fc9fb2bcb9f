"""Builds the native module from source."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from .project import BUILD, MODULE, ROOT, SetupError, Unavailable, pip_install, run

BUILD_TOOLS = ("cmake>=3.25", "ninja", "pybind11>=3")
HEADER_PACKAGES = ("libspdlog-dev", "nlohmann-json3-dev")
OLDEST_CUDA = (12, 8)  # the first that compiles for RTX 50


def tools(name: str, *requirements: str) -> Path:
    """A folder under build/ that holds these packages, so that the user's own environment stays as it is."""
    folder = BUILD / name
    record = folder / "installed.txt"
    if not record.is_file() or record.read_text(encoding="utf-8") != str(requirements):
        pip_install("--quiet", "--upgrade", "--target", folder, *requirements)
        record.write_text(str(requirements), encoding="utf-8")
    return folder


def find_nvcc() -> str:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home] + os.get_exec_path()
    nvcc = shutil.which("nvcc", path=os.pathsep.join(folders))
    version = nvcc and re.search(rb"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"]))
    if not nvcc or not version or (int(version[1]), int(version[2])) < OLDEST_CUDA:
        raise Unavailable(
            "Building needs the CUDA Toolkit {}.{} or newer, and no such nvcc is on PATH or under CUDA_HOME. "
            "Get it from https://developer.nvidia.com/cuda-downloads.".format(*OLDEST_CUDA)
        )
    return nvcc


def require_host_tools() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        raise Unavailable("Building needs Python's headers (python3-dev), which ComfyUI's portable Python never has.")
    if not shutil.which(os.environ.get("CXX", "cl" if os.name == "nt" else "c++")):
        raise Unavailable("Building needs a C++20 compiler: g++, or Visual Studio 2022 from its x64 command prompt.")
    has_headers = all(Path("/usr/include", name).is_dir() for name in ("spdlog", "nlohmann"))
    if not has_headers and shutil.which("apt-get") and os.geteuid() == 0:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-qqy", *HEADER_PACKAGES)


def cmake(*arguments: object) -> None:
    run(tools("tools", *BUILD_TOOLS) / "cmake/data/bin/cmake", *arguments)


def configure(folder: Path, **settings: object) -> None:
    """Keel's settings from an earlier run are dropped. CMAKE_ARGS may add others."""
    installed = tools("tools", *BUILD_TOOLS)
    settings = {
        "CMAKE_MAKE_PROGRAM": shutil.which("ninja", path=installed / "bin"),
        "Python_EXECUTABLE": sys.executable,
        "KEEL_NVCC": find_nvcc(),
        "KEEL_PYBIND11_INCLUDE": installed / "pybind11/include",
        **settings,
    }
    definitions = [f"-D{name}={str(value).replace(os.sep, '/')}" for name, value in settings.items()]
    extra = shlex.split(os.environ.get("CMAKE_ARGS", ""))
    cmake("-S", ROOT, "-B", folder, "-GNinja", "--log-level=WARNING", "-UKEEL_*", *definitions, *extra)


def build(with_tests: bool) -> None:
    if not (ROOT / "CMakeLists.txt").is_file():
        raise Unavailable("This copy of Keel has no sources to build.")
    find_nvcc()
    require_host_tools()
    tools("tools", *BUILD_TOOLS)
    try:
        configure(BUILD, KEEL_TESTS=with_tests)
    except SetupError as error:
        raise Unavailable(
            "CMake lacks something, named above. The headers of spdlog and nlohmann/json come from "
            f"`sudo apt-get install {' '.join(HEADER_PACKAGES)}`, or from conda-forge or vcpkg."
        ) from error
    MODULE.unlink(missing_ok=True)  # A damaged one may look up to date.
    cmake("--build", BUILD)
