"""install.py on a machine with no toolchain, against a release on a local server."""

import hashlib
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sandbox import MODULE_NAME, ROOT, assert_falls_back, assert_runs_int8, attention_report, run

BINARY = (ROOT / "keel_attention" / MODULE_NAME).read_bytes()


def install(checkout, *arguments, status=0):
    return run(
        sys.executable, "install.py", *arguments, status=status, cwd=checkout, PATH="", CUDA_HOME="", CUDA_PATH=""
    )


def set_address(checkout, address):
    path = checkout / "pyproject.toml"
    text = re.sub(r"(?m)^release-address = .*", f'release-address = "{address}"', path.read_text(encoding="utf-8"))
    # Saved as Notepad would.
    path.write_text(re.sub(r"(?m)^version = .*", 'version = "1.2.3"', text), encoding="utf-8-sig", newline="\r\n")


@pytest.fixture
def release(checkout):
    """The files on the server, by name. A test may change them."""
    files = {MODULE_NAME: BINARY, "SHA256SUMS": f"{hashlib.sha256(BINARY).hexdigest()}  {MODULE_NAME}\n".encode()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = files.get(self.path.removeprefix("/releases/v1.2.3/"))
            self.send_response(404 if body is None else 200)
            self.end_headers()
            self.wfile.write(body or b"")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        set_address(checkout, f"http://127.0.0.1:{server.server_port}/releases/")
        yield files
        server.shutdown()


def modules(checkout):
    return {path.name: path.read_bytes() for path in (checkout / "keel_attention").glob("_native*")}


def test_downloads_once_and_runs(checkout, release):
    assert "Downloading" in install(checkout)
    assert modules(checkout) == {MODULE_NAME: BINARY}
    assert_runs_int8(attention_report(sys.executable, folder=checkout))
    release.clear()
    assert "up to date" in install(checkout)


def test_repairs_a_damaged_module(checkout, release):
    (checkout / "keel_attention" / MODULE_NAME).write_bytes(BINARY[:-1000])
    install(checkout)
    assert modules(checkout) == {MODULE_NAME: BINARY}


def test_without_an_address_says_what_to_do_and_leaves_pytorch(checkout):
    set_address(checkout, "")
    output = install(checkout)
    for words in ("CUDA Toolkit", "release-address", "PyTorch attention", "keel-1.2.3.zip"):
        assert words in output
    assert_falls_back(attention_report(sys.executable, folder=checkout), "install.py")


def test_the_tests_need_a_toolchain(checkout):
    assert "CUDA Toolkit" in install(checkout, "--test", status=1)


@pytest.mark.parametrize(
    ("name", "content", "status", "words"),
    [
        pytest.param(MODULE_NAME, BINARY[:-1], 1, "does not match its checksum", id="cut short"),
        pytest.param(MODULE_NAME, None, 1, "404", id="no binary"),
        pytest.param("SHA256SUMS", None, 1, "404", id="no release"),
        pytest.param("SHA256SUMS", b"0" * 64 + b"  _native.other.so\n", 0, "no binary for this Python", id="no match"),
    ],
)
def test_a_bad_release_leaves_the_old_module(checkout, release, name, content, status, words):
    (checkout / "keel_attention" / MODULE_NAME).write_bytes(b"older")
    release[name] = content
    assert words in install(checkout, status=status)
    assert modules(checkout) == {MODULE_NAME: b"older"}


def test_refuses_a_release_of_other_sources(checkout, release):
    (checkout / "native/newer.h").write_text("#pragma once\n")
    assert "git checkout v1.2.3" in install(checkout)
    assert modules(checkout) == {}
