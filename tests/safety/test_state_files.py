"""Whatever is wrong with the state folder, the render finishes and the user is told."""

import json
import stat
import sys

import pytest

RENDER = "safety.begin_prompt(); say(attend()); safety.end_prompt(); say(' '.join(safety.notices()))"
INCIDENT = "safety.begin_prompt(); attend(); gate.note_fault(0, 700)"
KILLED = "safety.begin_prompt(); attend(); os._exit(0)"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")


def truncate(path):
    path.write_bytes(path.read_bytes()[:40])


def test_truncated_verdicts_are_made_again(gpu):
    truncate(*gpu.home.glob("verdicts/*"))
    assert gpu.run(RENDER) == ["int8", ""]
    assert gpu.launches()


def test_a_truncated_marker_is_reported_and_not_penalised(gpu):
    gpu.run(KILLED)
    truncate(*gpu.home.glob("markers/*.json"))
    backend, notice = gpu.run(RENDER)
    assert backend == "int8" and "marker was damaged" in notice


def test_a_truncated_incident_is_reported_until_reset(gpu):
    gpu.run(INCIDENT)
    truncate(*gpu.home.glob("incidents/*"))
    backend, notice = gpu.run(RENDER)
    assert backend == "int8" and "is damaged" in notice
    gpu.cli("reset")
    assert gpu.json("report")["problems"] == []


@pytest.mark.parametrize("folder", ["verdicts", "markers", "incidents"])
def test_a_newer_keels_file_is_left_alone(gpu, folder):
    gpu.run(INCIDENT if folder == "incidents" else KILLED)
    (path,) = gpu.home.glob(f"{folder}/*.json")
    path.write_text('{"version": 2}', encoding="utf-8")
    backend, notice = gpu.run(RENDER)
    assert backend == "int8" and "newer Keel" in notice
    gpu.cli("reset")
    assert path.read_text(encoding="utf-8") == '{"version": 2}'


@pytest.mark.parametrize("folder", ["verdicts", "markers", "incidents"])
@pytest.mark.parametrize("value", [3, "x", [[]], {"x": 1}])
def test_values_of_the_wrong_type_are_survived(gpu, folder, value):
    gpu.run(INCIDENT if folder == "incidents" else KILLED)
    (path,) = gpu.home.glob(f"{folder}/*.json")
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_bytes()), value) | {"version": 1}), encoding="utf-8")
    assert gpu.cli("report").returncode == 0


def test_read_only_files_still_serve(gpu):
    gpu.run(INCIDENT)
    for path in gpu.home.glob("*/*"):
        path.chmod(stat.S_IREAD)
    assert gpu.run(RENDER)[0] == "pytorch"
    answer = gpu.json("reset")
    assert answer["done"] == (gpu.device()["verdict"]["state"] != "safe_mode")
    assert answer["done"] or "read-only" in answer["message"]


def test_a_folder_that_cannot_be_written_is_named(untested):
    untested.home.write_text("a file in the way", encoding="utf-8")
    backend, notice = untested.run(RENDER)
    assert backend == "int8" and "cannot write" in notice and untested.home.name in notice


@posix_only
def test_a_full_disk_is_named(gpu):
    backend, notice = gpu.run(FULL_DISK + RENDER)
    assert backend == "int8" and "cannot write" in notice
    assert list(gpu.home.glob("markers/*")) == []


@posix_only
def test_a_full_disk_does_not_lose_an_incident_or_block_a_reset(gpu):
    gpu.run(KILLED)
    gpu.reboot()
    assert gpu.run(FULL_DISK + RENDER)[0] == "pytorch"
    assert gpu.run(RENDER)[0] == "pytorch"
    assert gpu.run(FULL_DISK + "say(safety.reset())")[0].startswith("Safe mode is lifted")
    assert gpu.device()["verdict"]["state"] == "untested"
