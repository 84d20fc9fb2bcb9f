"""The tools of a build arrive whatever pip is set to, and through a download that breaks off."""

import sys
import zipfile

import pytest

from keel_setup import packages


@pytest.fixture
def tool(server, tmp_path, monkeypatch):
    """The address of a wheel."""
    monkeypatch.setattr(packages, "BUILD", tmp_path / "build")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_CACHE_DIR", "1")
    (tmp_path / "served").mkdir()
    with zipfile.ZipFile(tmp_path / "served/tool-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tool.py", "")
        wheel.writestr("tool-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tool\nVersion: 1\n")
        wheel.writestr("tool-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("tool-1.dist-info/RECORD", "")
    return f"{server}/tool-1-py3-none-any.whl"


@pytest.mark.parametrize("setting", ["user = true", "prefix = {folder}", "require-virtualenv = true"])
def test_pips_settings_for_environments_do_not_apply(tool, tmp_path, monkeypatch, setting):
    (tmp_path / "pip.conf").write_text(f"[global]\n{setting.format(folder=tmp_path / 'elsewhere')}\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    # This pip, run outside any virtual environment, as ComfyUI's portable Python is.
    pip = pytest.importorskip("pip").__path__[0]
    monkeypatch.setattr(packages, "pip", lambda: [sys._base_executable, f"{pip}/__pip-runner__.py"])
    assert (packages.from_pypi("tool", tool) / "tool.py").is_file()


def test_a_cut_download_is_tried_again(tool, mishaps):
    mishaps.append("cut")
    assert (packages.from_pypi("tool", tool) / "tool.py").is_file() and not mishaps
