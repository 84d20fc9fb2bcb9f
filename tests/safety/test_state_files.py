"""Whatever is wrong with the state folder, the render finishes and the user is told."""

import json
import os
import shutil
import stat
import sys

import pytest

pytestmark = pytest.mark.windows
RENDER = "safety.begin_prompt(); say(attend()); safety.end_prompt(); say(' '.join(report.notices()))"
CHECK = RENDER.replace("attend", "guarded")
INCIDENT = "safety.begin_prompt(); launch(); gate.note_fault(0, 700)"
KILLED = "safety.begin_prompt(); launch(); os._exit(0)"
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); "
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a file size limit")


def truncate(path):
    path.write_bytes(path.read_bytes()[:40])


def test_truncated_verdicts_are_made_again(gpu):
    truncate(*gpu.home.glob("verdicts/*"))
    assert gpu.run(RENDER) == ["int8", ""]
    assert gpu.launches()


@pytest.mark.parametrize("rebooted", [False, True])
def test_the_record_stands_in_for_a_damaged_marker(gpu, rebooted):
    gpu.run(KILLED)
    if rebooted:
        gpu.reboot()
    truncate(*gpu.home.glob("markers/*.json"))
    guarded, notice = gpu.run(CHECK)
    assert guarded == rebooted and "marker was damaged" in notice
    assert gpu.json("analyze")["failure"]["answer"] == ("reboot" if rebooted else "none")


@pytest.mark.parametrize(
    ("script", "damaged"),
    [(INCIDENT, ["incidents"]), (INCIDENT, ["incidents", "records"]), (KILLED, ["markers", "records"])],
    ids=["incident", "incident-and-record", "marker-and-record"],
)
def test_damage_holds_safe_mode_until_reset(gpu, script, damaged):
    gpu.run(script)
    gpu.reboot()
    for folder in damaged:
        for path in gpu.home.glob(f"{folder}/*.json*"):
            path.write_bytes(bytes(500))
    guarded, notice = gpu.run(CHECK)
    assert guarded and "damaged" in notice
    assert "Safe mode" in gpu.cli("report").stdout.partition("\n")[0]
    assert gpu.json("analyze")["failure"]["answer"] == ("unknown" if "records" in damaged else "fatal_error")
    assert gpu.json("reset")["done"]
    assert gpu.run(CHECK) == [False, ""]


def test_a_damaged_incident_that_had_cost_nothing_still_costs_nothing(gpu):
    gpu.run(KILLED)
    gpu.cli("report")
    truncate(*gpu.home.glob("incidents/*"))
    guarded, notice = gpu.run(CHECK)
    assert not guarded and "is damaged" in notice


@pytest.mark.parametrize("damage", [os.remove, truncate])
def test_a_later_renders_record_never_stands_in_for_an_incidents(gpu, damage):
    gpu.run(INCIDENT)
    (record,) = gpu.home.glob("records/*")
    gpu.run("safety.begin_prompt(); launch()")
    damage(record)
    analysis = gpu.json("analyze")
    answers = [analysis[question]["answer"] for question in ("failure", "int8_launched", "aimdo_order")]
    assert answers == ["fatal_error", "yes", "unknown"]
    assert "only the incident's own summary" in analysis["files"][0]["not_understood"][0]


@pytest.mark.skipif(sys.platform == "win32", reason="needs a symbolic link")
@pytest.mark.parametrize("folder", ["incidents", "markers"])
def test_a_folder_that_cannot_be_read_means_safe_mode_and_says_so(gpu, folder):
    shutil.rmtree(gpu.home / folder, ignore_errors=True)
    (gpu.home / folder).symlink_to(folder)  # A loop, which not even root can read.
    guarded, notice = gpu.run(CHECK)
    assert guarded and "Keel cannot read" in notice and "KEEL_HOME" in notice
    assert "cannot be read" in gpu.json("reset")["message"]
    assert gpu.json("analyze")["failure"]["answer"] == "unknown"


@pytest.mark.skipif(sys.platform == "win32", reason="needs another user")
def test_another_users_marker_still_counts(gpu):
    gpu.run(KILLED)
    gpu.reboot()
    for path in [gpu.home, *gpu.home.rglob("*")]:
        path.chmod(0o555)
    # Root may write anywhere, so the script gives that up. It first enters the folder, whose parents are private.
    become_nobody = f"""
        os.chdir({str(gpu.home)!a})
        safety.state.home = lambda: pathlib.Path(".")
        safety.state.probe()
        if os.getuid() == 0:
            os.setuid(65534)
        say(guarded()); say(" ".join(report.notices())); say(safety.reset()[1]); say(guarded())
        os._exit(0)
    """
    guarded, notice, reset, still_guarded = gpu.run(become_nobody)
    assert guarded and still_guarded and "the machine went down" in notice and "could not be lifted" in reset


def test_what_killed_processes_leave_among_the_markers_is_swept_once_it_is_old(gpu):
    (gpu.home / "markers").mkdir(exist_ok=True)
    names = ("20260101-000000000-0000000a.lock", "20260101-000000000-0000000a.json.0000000a", "young.lock")
    for name in names:
        (gpu.home / "markers" / name).touch()
    for name in names[:2]:
        os.utime(gpu.home / "markers" / name, (1e9, 1e9))
    gpu.cli("report")
    assert [path.name for path in gpu.home.glob("markers/*")] == ["young.lock"]


@pytest.mark.parametrize("folder", ["verdicts", "markers", "incidents"])
def test_a_newer_keels_file_is_left_alone(gpu, folder):
    gpu.run(INCIDENT if folder == "incidents" else KILLED)
    (path,) = gpu.home.glob(f"{folder}/*.json")
    path.write_text('{"version": 2}', encoding="utf-8")
    guarded, notice = gpu.run("report.build(); " + CHECK)
    assert not guarded and "newer Keel" in notice
    gpu.cli("reset")
    assert path.read_text(encoding="utf-8") == '{"version": 2}'


@pytest.mark.once
@pytest.mark.parametrize("folder", ["verdicts", "markers", "incidents"])
@pytest.mark.parametrize("value", [3, "x", [[]], {"x": 1}])
def test_values_of_the_wrong_type_are_survived(gpu, folder, value):
    gpu.run(INCIDENT if folder == "incidents" else KILLED)
    (path,) = gpu.home.glob(f"{folder}/*.json")
    path.write_text(json.dumps(dict.fromkeys(json.loads(path.read_bytes()), value) | {"version": 1}), encoding="utf-8")
    assert gpu.cli("report").returncode == 0 and gpu.cli("analyze").returncode == 0


def test_read_only_files_still_serve(gpu):
    gpu.run(INCIDENT)
    for path in gpu.home.glob("*/*"):
        path.chmod(stat.S_IREAD)
    assert gpu.run(CHECK)[0]
    answer = gpu.json("reset")
    assert answer["done"] == (gpu.device()["verdict"]["state"] != "safe_mode")
    assert answer["done"] or "read-only" in answer["message"]


def test_a_folder_that_cannot_be_written_is_named(untested):
    untested.home.write_text("a file in the way", encoding="utf-8")
    backend, notice = untested.run(RENDER)
    assert backend == "int8" and "cannot write" in notice and untested.home.name in notice
    assert "cannot write" in untested.cli("report").stdout.partition("\n")[0]


@posix_only
def test_a_full_disk_is_named(gpu):
    backend, notice = gpu.run("import torch; " + FULL_DISK + RENDER)
    assert backend == "int8" and "cannot write" in notice
    assert list(gpu.home.glob("markers/*")) == []


@posix_only
def test_a_full_disk_does_not_lose_an_incident_or_block_a_reset(gpu):
    gpu.run(KILLED)
    gpu.reboot()
    assert gpu.run(FULL_DISK + CHECK)[0]
    assert gpu.run(CHECK)[0]
    assert gpu.run(FULL_DISK + "say(safety.reset()[1])")[0].startswith("Safe mode is lifted")
    assert gpu.device()["verdict"]["state"] == "untested"


@posix_only
@pytest.mark.parametrize("steps_before", [0, 1, 2], ids=["from-the-start", "before-the-launch", "after-the-launch"])
@pytest.mark.parametrize("ending", ["os._exit(0)", "gate.note_fault(0, 700)", "make('lost')"])
def test_a_crash_on_a_full_disk_is_remembered(gpu, steps_before, ending):
    steps = ["safety.begin_prompt(); ", "launch(); ", ending]
    steps.insert(steps_before, FULL_DISK)
    gpu.run("".join(steps))
    gpu.reboot()
    assert gpu.run("say(guarded()); say(safety.reset()[0]); say(guarded())") == [True, True, False]


@posix_only
def test_an_incident_is_written_out_once_there_is_room(gpu):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, ({}, -1))"
    gpu.run(f"import resource; {limit.format(0)}; {INCIDENT}; {limit.format(-1)}; safety.begin_prompt()")
    assert gpu.json("report")["last_incident"]["detail"] == "CUDA error 700"
