"""The kernels under NVRTC, which compiles them on Windows, and has only the standard headers of cmake/nvrtc.py."""

import re
import subprocess
import sys

import pytest
import sass

from keel_attention import native
from keel_attention.freshness import ROOT
from keel_setup.toolchain import nvrtc

KERNELS = ROOT / "native/kernels"


@pytest.fixture
def image(tmp_path):
    return tmp_path / "image.fatbin"


def run_nvrtc(image, source, *arguments):
    command = [sys.executable, ROOT / "cmake/nvrtc.py", nvrtc()["KEEL_NVRTC"], image, source, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("source", sorted(KERNELS.rglob("*.cu")), ids=lambda source: source.stem)
def test_every_file_is_accepted(source, image):
    target = "compute_90a" if source.parent.name == "hopper" else "compute_120"
    done = run_nvrtc(image, source, target, "--fdevice-syntax-only")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("stem", "target", "pattern"),
    [
        ("portable_256", "sm_89", r"portable_256.*"),
        ("portable_64", "sm_80", r"portable_64(_masked|_precise)?"),
        ("portable_blocks", "sm_90", r".*_blocks"),
    ],
)
def test_the_kernels_that_are_shortest_of_registers_do_not_spill(image, stem, target, pattern):
    """The full matrix checks every kernel for every card."""
    done = run_nvrtc(image, KERNELS / f"portable/{stem}.cu", target)
    assert done.returncode == 0, done.stderr
    listings = sass.by_function(sass.cuobjdump("-sass", image))
    names = [kernel["name"] for kernel in native.load().kernels() if re.fullmatch(pattern, kernel["name"])]
    assert names
    for name in names:
        loops = sass.main_loops(sass.parse(listings[f"keel_{name}", target]))
        assert loops and not any(map(sass.spills, loops)) and not any(map(sass.flushing_multiply_adds, loops))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("#include <vector>", "vector"),
        ('#include "kernels/variants.h"\nconstexpr auto v = keel::variant_named("misspelt");', "constant"),
    ],
)
def test_an_error_is_shown_and_leaves_no_image(tmp_path, image, text, cause):
    source = tmp_path / "wrong.cu"
    source.write_text(text)
    done = run_nvrtc(image, source, "sm_89")
    assert done.returncode == 1 and cause in done.stderr and not image.exists()
