"""The installer's steps, in order."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from keel_attention import command_line, python_command

from .build import build
from .module import in_package, provide_module
from .packages import from_pypi, pip_install
from .project import ROOT, SetupError, Unavailable, run
from .toolchain import nvrtc

VENV = ROOT / ".venv"
VENV_PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
DISASSEMBLER = ("nvidia-cuda-cuobjdump", "nvidia-cuda-nvdisasm")


def in_venv() -> bool:
    return Path(sys.prefix).resolve() == VENV.resolve()


def rerun_in_venv() -> int:
    print(f"{sys.executable} has no torch, so Keel uses {VENV_PYTHON}")
    if not any(VENV_PYTHON.parent.glob("pip*")):
        run(sys.executable, "-m", "venv", VENV)
    return subprocess.call([str(VENV_PYTHON), *sys.argv])


def add_missing(**package_of_module: str) -> None:
    if missing := [package for module, package in package_of_module.items() if not find_spec(module)]:
        pip_install(*missing)


def next_steps() -> str:
    lines = [f"\nKeel is installed for {sys.executable}. Next:"]
    if in_venv() or ROOT.parent.name != "custom_nodes":
        lines += ["- For the nodes, put this folder in custom_nodes and run install.py with ComfyUI's Python."]
        lines += [f"- For the API outside this folder, run: {python_command('-m', 'pip', 'install', str(ROOT))}"]
    else:
        lines += ["- Restart ComfyUI, and put Model Attention Backend (Keel) between your model and the sampler."]
        lines += ["  Or open one of Keel's workflows under Templates > Extensions."]
    return "\n".join([*lines, f"- To test the kernels on your card, run: {command_line('selftest')}"])


def run_tests(arguments: list[str]) -> int:
    add_missing(pytest="pytest", xdist="pytest-xdist", hypothesis="hypothesis", numpy="numpy", PIL="pillow")
    if in_venv():  # These could change the packages of a ComfyUI, so elsewhere their tests skip.
        add_missing(diffusers="diffusers", transformers="transformers", accelerate="accelerate")
    from_pypi("disassembler", *DISASSEMBLER)
    nvrtc()  # Now, or the tests' processes would download it into one folder at once.
    pytest = [sys.executable, "-m", "pytest", "--numprocesses=auto", "--dist=worksteal"]
    # Not from the root, whose nodes/ would hide ComfyUI's nodes.py.
    return subprocess.call([*pytest, *arguments], cwd=ROOT / "tests")


def install(test_arguments: list[str] | None) -> int:
    """Gives the exit status. Having no way to the module is no failure, as the nodes work without it."""
    try:
        if not find_spec("torch"):
            if not in_venv():
                return rerun_in_venv()
            add_missing(torch="torch", numpy="numpy")
        if test_arguments is None:
            provide_module()
        else:
            build(with_tests=True)
        run(*in_package("bench", "first_run"))
        if test_arguments is not None:
            return run_tests(test_arguments)
        print(next_steps())
        return 0
    except (OSError, SetupError, Unavailable) as error:
        again = python_command(str(ROOT / "install.py"), *sys.argv[1:])
        print(f"{error}\nWhen what is named above is mended, run: {again}")
        return int(not isinstance(error, Unavailable) or test_arguments is not None)
