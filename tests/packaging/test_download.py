"""install.py on a machine with no toolchain, against a release on a local server."""

import hashlib
import shutil
import sys
from types import SimpleNamespace

import pytest
from sandbox import (
    MODULE_NAME,
    NO_TOOLCHAIN,
    ROOT,
    assert_falls_back,
    assert_runs_int8,
    attention_report,
    run,
    set_setting,
)

from keel_setup import download as downloads
from keel_setup.download import releases_of
from keel_setup.project import SetupError, source_tag

BINARY = (ROOT / "keel_attention" / MODULE_NAME).read_bytes()


def install(checkout, *arguments, status=0):
    """With no package index either, so that nothing can be built."""
    offline = {"PIP_NO_INDEX": 1, "PIP_FIND_LINKS": checkout}
    return run(sys.executable, "install.py", *arguments, status=status, cwd=checkout, **NO_TOOLCHAIN, **offline)


def set_origin(checkout, url):
    run("git", "init", "-q", cwd=checkout)
    run("git", "remote", "add", "backup", "/mnt/backup/keel", cwd=checkout)
    run("git", "remote", "add", "origin", url, cwd=checkout)


@pytest.fixture
def release(checkout, server, tmp_path):
    """The folder of the checkout's release, at its origin. A test may change it."""
    folder = tmp_path / "served/owner/keel/releases/download" / source_tag()
    folder.mkdir(parents=True)
    (folder / MODULE_NAME).write_bytes(BINARY)
    (folder / "SHA256SUMS").write_text(f"{hashlib.sha256(BINARY).hexdigest()}  {MODULE_NAME}\n")
    set_origin(checkout, f"{server}/owner/keel.git")
    set_setting(checkout, "release-address", "")
    set_setting(checkout, "version", "1.2.3")
    return folder


def modules(checkout):
    return {path.name: path.read_bytes() for path in (checkout / "keel_attention").glob("_native*")}


def test_downloads_once_through_a_bad_network_and_says_what_to_do_next(checkout, release, mishaps):
    mishaps += [502, None, "cut"]
    output = install(checkout)
    assert output.count("Trying again") == 2 and "Building" not in output
    assert "put this folder in custom_nodes" in output and output.endswith(" selftest\n")
    assert modules(checkout) == {MODULE_NAME: BINARY}
    shutil.rmtree(release)
    moved = checkout.parent.rename(checkout.parent.with_name("custom_nodes")) / checkout.name
    output = install(moved)
    assert "up to date" in output and "Restart ComfyUI" in output
    assert_runs_int8(attention_report(sys.executable, folder=moved))


@pytest.fixture
def download(release, server, tmp_path, monkeypatch):
    """Downloads in this process, to tmp_path. Its pauses are noted, and take no time."""
    monkeypatch.setattr(downloads, "MODULE", tmp_path / MODULE_NAME)
    monkeypatch.setattr(downloads, "release_address", lambda: f"{server}/owner/keel/releases/download")
    pauses = []
    monkeypatch.setattr(downloads, "time", SimpleNamespace(sleep=pauses.append))
    return SimpleNamespace(run=downloads.download, pauses=pauses, module=downloads.MODULE)


@pytest.mark.parametrize("mishap", [408, 429, 500, 502, 503, "cut", "reset", "portal"])
def test_what_may_pass_is_tried_again(download, mishaps, mishap):
    mishaps += [mishap, None, mishap, mishap]
    download.run()
    assert download.module.read_bytes() == BINARY
    assert download.pauses == ([60, 60, 60] if mishap == 429 else [1, 1, 2])


@pytest.mark.parametrize(
    ("answers", "pauses", "cause"),
    [
        ([502] * 6, 5, "502"),
        (["portal"] * 6, 5, "no list of checksums"),
        ([None] + ["portal"] * 6, 5, "does not match its checksum"),
        ([403], 0, "403"),
    ],
)
def test_what_does_not_pass_is_named_and_leaves_the_old_module(download, mishaps, answers, pauses, cause):
    download.module.write_bytes(b"older")
    mishaps += answers
    with pytest.raises(SetupError, match=cause):
        download.run()
    assert (len(download.pauses), download.module.read_bytes()) == (pauses, b"older")


@pytest.mark.parametrize(
    "remote",
    [
        "https://forge.example/owner/keel",
        "https://forge.example/owner/keel.git/",
        "https://name:secret@forge.example/owner/keel.git",
        "git@forge.example:owner/keel.git",
        "ssh://git@forge.example:2222/owner/keel.git",
    ],
)
def test_every_form_of_a_remote_leads_to_its_releases(remote):
    assert releases_of(remote) == "https://forge.example/owner/keel/releases/download"


@pytest.mark.parametrize("remote", ["/srv/keel", "../keel", "file:///srv/keel", "C:/keel", r"C:\\keel"])
def test_a_folder_has_no_releases(remote):
    assert releases_of(remote) == ""


def test_repairs_a_damaged_module_from_a_mirror_that_holds_only_versions(checkout, release, server, tmp_path):
    (checkout / "keel_attention" / MODULE_NAME).write_bytes(BINARY[:-1000])
    shutil.copytree(release, tmp_path / "served/mirror/v1.2.3")
    set_setting(checkout, "release-address", f"{server}/mirror/")
    assert "/mirror/v1.2.3/" in install(checkout)
    assert modules(checkout) == {MODULE_NAME: BINARY}


def test_without_an_address_says_what_to_do_and_leaves_pytorch(checkout):
    set_origin(checkout.parent, "http://127.0.0.1:1/ComfyUI.git")  # The repository round it is not Keel's.
    set_setting(checkout, "release-address", "")
    output = install(checkout)
    for words in ("release-address", "tools for a build", "PyTorch attention", ".zip", "mended, run: "):
        assert words in output
    assert_falls_back(attention_report(sys.executable, folder=checkout), "install.py")


def test_the_tests_need_a_toolchain(checkout):
    assert "tools for a build" in install(checkout, "--test", status=1)


@pytest.mark.parametrize(
    ("name", "content", "status", "words"),
    [
        pytest.param(MODULE_NAME, None, 1, "404", id="no binary"),
        pytest.param("SHA256SUMS", None, 0, "no release keel-source-", id="no release"),
        pytest.param("SHA256SUMS", b"0" * 64 + b"  _native.other.so\n", 0, "no binary for this Python", id="no match"),
    ],
)
def test_a_bad_release_leaves_the_old_module(checkout, release, name, content, status, words):
    (checkout / "keel_attention" / MODULE_NAME).write_bytes(b"older")
    (release / name).unlink()
    if content:
        (release / name).write_bytes(content)
    assert words in install(checkout, status=status)
    assert modules(checkout) == {MODULE_NAME: b"older"}


def test_refuses_a_release_of_other_sources(checkout, release):
    release.rename(release.with_name("v1.2.3"))
    (checkout / "native/newer.h").write_text("#pragma once\n")
    assert "git checkout v1.2.3" in install(checkout)
    assert modules(checkout) == {}
