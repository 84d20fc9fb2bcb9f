import json
import shutil
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "fakes"))
from fake_gpu import FakeGpu

from keel_attention import cli
from keel_attention.diagnostics import analysis


@pytest.fixture
def untested(tmp_path):
    """One sound sm_120 card, which Keel has never seen."""
    return FakeGpu(tmp_path)


@pytest.fixture(scope="session")
def first_start(tmp_path_factory):
    machine = FakeGpu(tmp_path_factory.mktemp("first-start"))
    assert machine.cli("selftest").returncode == 0
    return machine


@pytest.fixture
def gpu(untested, first_start):
    """The same card, with its passed self-test stored."""
    shutil.copytree(first_start.home, untested.home)
    return untested


@pytest.fixture(scope="session")
def kernels(first_start):
    return list(first_start.device()["kernels"])


@pytest.fixture
def save(tmp_path):
    """Writes each text to a file, and gives their paths."""

    def write(*texts, encoding="utf-8"):
        paths = [tmp_path / f"fichier é {index}.txt" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return paths

    return write


@pytest.fixture
def analyze(save, monkeypatch, capsys):
    """`keel analyze` on these texts, on a machine without the native module. The JSON, and the printed "text"."""
    monkeypatch.setattr(analysis, "refreshed_supervisor", lambda: None)

    def run(*texts, encoding="utf-8"):
        arguments = ["analyze", *map(str, save(*texts, encoding=encoding))]
        status = cli.main([*arguments, "--json"])
        result = json.loads(capsys.readouterr().out)
        assert cli.main(arguments) == status == (2 if "error" in result else 0)
        return result | {"text": capsys.readouterr().out}

    return run
