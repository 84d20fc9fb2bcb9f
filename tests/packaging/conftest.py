import functools
import shutil
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from sandbox import AWKWARD_NAME, DIST, ROOT, commit, run

from keel_setup.project import source_tag


@pytest.fixture
def checkout(tmp_path):
    """The tracked files as they are now, with nothing built."""
    folder = tmp_path / AWKWARD_NAME / "ComfyUI-Keel"
    for name in run("git", "ls-files", cwd=ROOT).splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


@pytest.fixture
def plugin(tmp_path):
    """The release's archive, unzipped into custom_nodes."""
    folder = tmp_path / AWKWARD_NAME / "custom_nodes"
    shutil.unpack_archive(next(DIST.glob("keel-*.zip")), folder)
    return folder / "keel"


@pytest.fixture
def mishaps():
    """What the server does with its next requests: an HTTP status, "cut", "reset", "portal", or None to serve it."""
    return []


class Handler(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        """A clone makes hundreds, which would bury CI's log."""

    def do_GET(self):
        mishap = self.server.mishaps.pop(0) if self.server.mishaps else None
        if mishap is None:
            super().do_GET()
        elif mishap == "cut":
            with self.send_head() as file:
                self.wfile.write(file.read(70))
        elif mishap != "reset":
            self.send_response(200 if mishap == "portal" else mishap)
            if mishap == 429:
                self.send_header("Retry-After", "3600")
            self.end_headers()
            self.wfile.write(b"<html>Please log in</html>")


@pytest.fixture
def server(tmp_path, mishaps):
    """The address at which the folder tmp_path/served is served."""
    handler = functools.partial(Handler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        http.mishaps = mishaps
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


@pytest.fixture
def published(checkout, server, tmp_path):
    """The URL of the repository on a forge, where the release workflow has published dist/ for its sources."""
    run("git", "init", "-q", cwd=checkout)
    commit(checkout)
    owner = tmp_path / "served/owner"
    run("git", "clone", "--bare", checkout, owner / "keel.git")
    run("git", "update-server-info", cwd=owner / "keel.git")
    shutil.copytree(DIST, owner / "keel/releases/download" / source_tag())
    return f"{server}/owner/keel.git"
