"""What `python -m release` wrote."""

import re
import zipfile

import pytest
from sandbox import DIST, run

pytestmark = pytest.mark.release


def test_checksums_cover_every_file():
    checked = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=DIST, LC_ALL="C").splitlines()
    assert set(checked) == {f"{path.name}: OK" for path in DIST.iterdir() if path.name != "SHA256SUMS"}


def test_linux_binaries_need_only_the_glibc_that_torch_needs():
    headers = run("objdump", "-p", *DIST.glob("*.so"))
    assert max(int(minor) for minor in re.findall(r"GLIBC_2\.(\d+)", headers)) <= 28
    needed = set(re.findall(r"NEEDED\s+([\w-]+)", headers))
    assert "libc" in needed
    assert needed <= {"libc", "libm", "libdl", "libpthread", "librt", "ld-linux-x86-64"}


def test_windows_binaries_need_only_python_and_windows():
    needed = set(re.findall(r"DLL Name: (\S+)\.dll", run("objdump", "-p", *DIST.glob("*.pyd")).lower(), re.IGNORECASE))
    assert "kernel32" in needed
    assert not [name for name in needed if not re.fullmatch(r"kernel32|advapi32|python3\d+|api-ms-win-crt-.*", name)]


def test_the_archive_has_every_binary_and_no_build_tools(plugin):
    assert (plugin / "keel_attention/safety/fatal_errors.csv").is_file()
    assert {path.name for path in plugin.glob("*/_native*")} == {path.name for path in DIST.glob("_native*")}
    present = {path.name for path in plugin.iterdir()}
    assert present >= {"__init__.py", "nodes", "web", "workflows", "keel.py", "LICENSE", "NOTICE"}
    assert not present & {"tests", "native", "release", ".ci"}


def test_the_registry_package_is_the_archive_without_the_installer():
    with zipfile.ZipFile(next(DIST.glob("keel-*.zip"))) as archive:
        whole = set(archive.namelist())
    with zipfile.ZipFile(next(DIST.glob("registry-*.zip"))) as package:
        assert {name.split("/")[1] for name in whole ^ set(package.namelist())} == {"install.py", "keel_setup"}
        assert not [name for name in package.namelist() if name.endswith(".py") and b'"pip"' in package.read(name)]


def test_each_wheel_has_its_own_binary_and_the_notices():
    wheels = list(DIST.glob("*.whl"))
    assert len(wheels) == len(list(DIST.glob("_native*")))
    for wheel in wheels:
        with zipfile.ZipFile(wheel) as contents:
            names = [name.rsplit("/", 1)[-1] for name in contents.namelist()]
        (module,) = (name for name in names if name.startswith("_native") and not name.endswith(".pyi"))
        assert re.search(r"-cp(\d+)-", wheel.name)[1] in module
        assert module.endswith(".pyd") == ("win_amd64" in wheel.name)
        assert {"LICENSE", "NOTICE", "fatal_errors.csv"} <= set(names)
