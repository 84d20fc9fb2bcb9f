"""Cross-compiles the native module with conda-forge's compilers and Pythons."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from keel_setup.build import cmake, configure, tools
from keel_setup.project import BUILD, ROOT, SetupError, run

WORK = BUILD / "release"
PLATFORMS = ("linux", "windows")
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
GLIBC = "2.28"  # what torch's own wheels need
TOOLCHAIN = ("gxx_impl_linux-64=14", "gxx_impl_win-64=14", f"sysroot_linux-64={GLIBC}", "spdlog", "nlohmann_json")
# The oldest torch that Keel supports, for its headers. The Windows wheel has the same ones and is the smallest.
TORCH_HEADERS = ("torch==2.9.0", "--no-deps", "--no-compile", "--platform=win_amd64", "--python-version=3.12")


@dataclass(frozen=True)
class Target:
    platform: str
    python: str

    @property
    def digits(self) -> str:
        return self.python.replace(".", "")

    @property
    def wheel_tag(self) -> str:
        system = "win_amd64" if self.platform == "windows" else f"manylinux_{GLIBC.replace('.', '_')}_x86_64"
        return f"cp{self.digits}-cp{self.digits}-{system}"

    def interpreter(self) -> Path:
        """The folder of a Python for this target."""
        subdir = "win-64" if self.platform == "windows" else "linux-64"
        return conda_environment(f"python-{self.platform}-{self.python}", subdir, f"python={self.python}", "python-gil")


def conda_environment(name: str, subdir: str, *packages: str) -> Path:
    folder = WORK / name
    if not any(folder.glob("conda-meta/*.json")):
        if not shutil.which("micromamba"):
            raise SetupError("A release needs micromamba on PATH: see https://mamba.readthedocs.io")
        channel = ("--override-channels", "--channel=conda-forge", f"--platform={subdir}")
        run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, *packages)
    return folder


def target_settings(target: Target, toolchain: Path) -> dict[str, object]:
    python = target.interpreter()
    if target.platform == "windows":
        return {
            "CMAKE_SYSTEM_NAME": "Windows",
            "CMAKE_CXX_COMPILER": toolchain / "bin/x86_64-w64-mingw32-g++",
            "CMAKE_MODULE_LINKER_FLAGS": "-s -static",
            "KEEL_MODULE_SUFFIX": f".cp{target.digits}-win_amd64.pyd",
            "KEEL_PYTHON_INCLUDE": python / "include",
            "KEEL_PYTHON_LIBRARY": python / f"libs/python{target.digits}.lib",
        }
    exports = f'"-Wl,--version-script={ROOT}/release/exports.map"'
    return {
        "CMAKE_CXX_COMPILER": toolchain / "bin/x86_64-conda-linux-gnu-g++",
        "CMAKE_MODULE_LINKER_FLAGS": f"-s -static-libstdc++ -static-libgcc {exports}",
        "KEEL_MODULE_SUFFIX": f".cpython-{target.digits}-x86_64-linux-gnu.so",
        "KEEL_PYTHON_INCLUDE": python / f"include/python{target.python}",
    }


def build_module(target: Target, output: Path, images: Path | None) -> Path:
    """A platform's targets share one build folder, so only the bindings are compiled for each Python."""
    toolchain = conda_environment("toolchain", "linux-64", *TOOLCHAIN)
    settings = target_settings(target, toolchain)
    configure(
        WORK / target.platform,
        CMAKE_PREFIX_PATH=toolchain,
        CMAKE_CXX_FLAGS="-Wno-dangling-reference",  # GCC 14 says so of any lookup by a temporary key
        KEEL_TORCH_INCLUDE=tools("release/torch", *TORCH_HEADERS) / "torch/include",
        KEEL_IMAGES=images or "",
        KEEL_MODULE_DIR=output,
        KEEL_TESTS=True,
        **settings,
    )
    cmake("--build", WORK / target.platform, "--target", "_native")
    return output / f"_native{settings['KEEL_MODULE_SUFFIX']}"
