"""Installs packages from PyPI and conda-forge, in an environment that need have neither pip nor conda."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .project import BUILD, SetupError, run


def pip() -> list[object]:
    """The command that runs pip for this Python. An environment made by uv has none, and is not given one."""
    if find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    if bundled := sorted(Path(sysconfig.get_path("stdlib")).glob("ensurepip/_bundled/pip-*.whl")):
        return [sys.executable, bundled[-1] / "pip"]
    if uv := shutil.which("uv"):
        return [uv, "tool", "run", "--python", sys.executable, "pip", "--python", sys.executable]
    raise SetupError(f"{sys.executable} has neither pip nor ensurepip, and uv is not on PATH. Install one of them.")


def run_download(*command: object, **options: Any) -> None:
    """pip and the conda client give up on a download that breaks off, but keep those that they finished."""
    try:
        run(*command, **options)
    except SetupError:
        print("Trying once more.")
        run(*command, **options)


def pip_install(*arguments: object, target: Path | None = None) -> None:
    """Overrides the settings of pip under which it would refuse the place."""
    place: list[object] = ["--no-user"] if sys.prefix != sys.base_prefix else []
    environment = dict(os.environ)
    if target:
        place = ["--no-user", "--prefix=", "--target", target]
        environment["PIP_REQUIRE_VIRTUALENV"] = "no"
    run_download(*pip(), "install", "--disable-pip-version-check", *place, *arguments, env=environment)


def provide(name: str, contents: tuple[str, ...], install: Callable[[Path], None]) -> Path:
    """A folder under build/, made again unless an install of the same contents was finished there."""
    folder = BUILD / name
    record = folder / "installed.txt"
    if not record.is_file() or record.read_text(encoding="utf-8") != str(contents):
        shutil.rmtree(folder, ignore_errors=True)
        install(folder)
        record.write_text(str(contents), encoding="utf-8")
    return folder


def from_pypi(name: str, *requirements: str, notice: str = "") -> Path:
    def install(folder: Path) -> None:
        if notice:
            print(notice)
        pip_install("--quiet", "--no-warn-conflicts", *requirements, target=folder)

    return provide(name, requirements, install)


def from_conda_forge(name: str, platform: str, *specs: str) -> Path:
    def install(folder: Path) -> None:
        notice = f"Downloading a conda client from PyPI: {22 if os.name == 'nt' else 27} MB"
        client = from_pypi("rattler", "py-rattler==0.30.*", notice=notice)
        run_download(sys.executable, Path(__file__).with_name("conda_install.py"), client, folder, platform, *specs)

    return provide(name, specs, install)
