"""Runs Keel as a user would: from a copy of the checkout or a release, in an environment of its own."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
DIST = ROOT / "dist"
MODULE_NAME = f"_native{sysconfig.get_config_var('EXT_SUFFIX')}"
TEST_PACKAGES = ("pytest", "hypothesis", "numpy", "pillow")
NO_TOOLCHAIN = {"PATH": "", "CUDA_HOME": "", "CUDA_PATH": ""}
AWKWARD_NAME = "Jörg's 模型 folder"
# uv writes no bytecode, so without Python's own, every process would compile torch again.
NOT_INHERITED = ("PYTHONDONTWRITEBYTECODE", "PYTHONPATH", "KEEL_TEST_RELEASE")
OLDEST_TORCH = "2.9.0"
RELEASE_BUILD = ROOT / "build/release"
FULL_MATRIX = os.environ.get("KEEL_TEST_RELEASE") == "full"


def run(*command, status=0, cwd=None, **environment):
    """Gives all that the command printed."""
    inherited = {name: value for name, value in os.environ.items() if name not in NOT_INHERITED}
    done = subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env={**inherited, **{name: str(value) for name, value in environment.items()}},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    )
    assert done.returncode == status, done.stdout[-20_000:]
    return done.stdout


def commit(repository):
    run("git", "add", "--all", cwd=repository)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "commit", "-qm", "Test", cwd=repository)


def set_setting(checkout, name, value):
    """In pyproject.toml, saved as Notepad would."""
    path = checkout / "pyproject.toml"
    text = re.sub(rf"(?m)^{name} = .*", f'{name} = "{value}"', path.read_text(encoding="utf-8-sig"))
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")


def uv(*arguments, **environment):
    return run(sys.executable, "-m", "uv", *arguments, **environment)


def released_pythons(suffix):
    return sorted(re.search(r"3(\d+)", path.name).expand(r"3.\1") for path in DIST.glob(f"*{suffix}"))


def new_python(folder, *packages, base=sys.executable):
    """A Python that has these packages and no others, not even pip."""
    uv("venv", "--python", base, folder)
    uv("pip", "install", "--python", folder / "bin/python", *packages)
    return folder / "bin/python"


def attention_report(*python, folder=None, **environment):
    arguments = [Path(__file__).with_name("attention_report.py"), *([folder] if folder else [])]
    return json.loads(run(*python, *arguments, cwd="/", **environment).splitlines()[-1])


def assert_runs_int8(report):
    """An error above zero shows that the quantised arithmetic ran, and not PyTorch's."""
    assert 1e-4 < report["int8"].get("error", 0) < 0.03, report


def assert_falls_back(report, *words):
    assert report["auto"]["error"] < 1e-5, report
    assert all(word in report["int8"].get("refused", "") for word in words), report


def marked(*markers):
    """Selects the tests that have all these markers. Other files are not even imported: they may not load there."""
    files = [
        path.relative_to(ROOT / "tests").as_posix()
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if all(f"mark.{marker}" in path.read_text(encoding="utf-8") for marker in markers)
    ]
    return [*files, "-m", " and ".join([*markers, "not once"])]


def assert_passes_tests(*python, plugin, selection, **environment):
    """Runs some of the project's tests on an unzipped plugin."""
    shutil.copytree(ROOT / "tests", plugin / "tests", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "benchmarks", plugin / "benchmarks")
    output = run(*python, "-m", "pytest", "-q", "--durations=5", *selection, cwd=plugin / "tests", **environment)
    assert re.search(r"\d+ passed", output), output
    print(*re.findall(r"(?m)^(?:[\d.]+s |\d+ passed).*", output), sep="\n")
