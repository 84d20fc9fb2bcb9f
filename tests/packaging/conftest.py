import shutil

import pytest
from sandbox import AWKWARD_NAME, DIST, ROOT, run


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
