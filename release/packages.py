"""Packs built modules into wheels and the plugin archive."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from keel_setup.build import tools
from keel_setup.download import CHECKSUMS
from keel_setup.project import ROOT, run, setting

# The archive has no sources: unzipping a newer one over it would leave some behind, and make its binaries look stale.
SOURCES = ("native", "cmake", "CMakeLists.txt")
PURE_WHEEL = "import sys, scikit_build_core.build as b; b.build_wheel(sys.argv[1], {'wheel.cmake': 'false'})"


def write_wheel(module: Path, tag: str, output: Path) -> None:
    """Adds the module to the wheel that pyproject.toml describes."""
    environment = {**os.environ, "PYTHONPATH": str(tools("release/packaging", "scikit-build-core", "wheel"))}
    with tempfile.TemporaryDirectory() as name:
        run(sys.executable, "-c", PURE_WHEEL, name, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL)
        tree = Path(name, "tree")
        shutil.unpack_archive(next(Path(name).glob("*.whl")), tree, "zip")
        shutil.copy(module, tree / "keel_attention")
        description = f"Wheel-Version: 1.0\nGenerator: keel\nRoot-Is-Purelib: false\nTag: {tag}\n"
        next(tree.glob("*.dist-info/WHEEL")).write_text(description, encoding="utf-8")
        run(sys.executable, "-m", "wheel", "pack", tree, "--dest-dir", output, env=environment)


def tracked_files(*options: str) -> set[str]:
    return set(subprocess.check_output(["git", "ls-files", "-z", *options], cwd=ROOT).decode().split("\0")[:-1])


def write_archive(modules: list[Path], output: Path) -> None:
    names = tracked_files() - tracked_files("-ci", "--exclude-from=.comfyignore") - tracked_files(*SOURCES)
    with zipfile.ZipFile(output / f"keel-{setting('version')}.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in sorted(names):
            archive.write(ROOT / name, f"keel/{name}")
        for module in modules:
            archive.write(module, f"keel/keel_attention/{module.name}")


def write_checksums(output: Path) -> None:
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(output.iterdir())]
    (output / CHECKSUMS).write_text("".join(lines), encoding="utf-8")
