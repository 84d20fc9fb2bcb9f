"""A binary is used only with the sources that it was built from."""

import shutil
import sys

import pytest
from sandbox import MODULE_NAME, ROOT, assert_falls_back, attention_report

import keel_attention
from keel_attention.freshness import is_stale


@pytest.fixture
def module(checkout):
    shutil.copy(ROOT / "keel_attention" / MODULE_NAME, checkout / "keel_attention")
    return checkout / "keel_attention" / MODULE_NAME


def test_a_stale_binary_is_not_used(checkout, module):
    with (checkout / "native/runtime/cuda/images.h").open("a") as source:
        source.write("// newer\n")
    assert is_stale(module, checkout)
    assert_falls_back(attention_report(sys.executable, folder=checkout), "install.py")


@pytest.mark.parametrize("name", ["keel_attention/safety/fatal_errors.csv", "cmake/python.cmake", "cmake/generate.py"])
def test_every_input_of_the_build_counts(checkout, module, name):
    with (checkout / name).open("a") as source:
        source.write("\n")
    assert is_stale(module, checkout)


def test_windows_line_endings_and_stray_files_change_nothing(checkout, module):
    for path in [*checkout.glob("native/**/*.*"), checkout / "CMakeLists.txt"]:
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    (checkout / "native/desktop.ini").write_text("[ViewState]\n")
    assert not is_stale(module, checkout)


def test_the_package_and_its_metadata_give_one_version():
    assert f'\nversion = "{keel_attention.__version__}"\n' in (ROOT / "pyproject.toml").read_text(encoding="utf-8")
