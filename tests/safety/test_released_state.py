"""samples/state-COMMIT are state folders that releases wrote, on two fake cards. They must open whole, for good.

In order: GPU 0 was lost and that was lifted; a render went well; GPU 1 gave error 700; a console was closed during a
render; and the machine went down during another. The last two have left only their markers.
"""

import shutil
from pathlib import Path

import pytest
from fake_gpu import card

pytestmark = pytest.mark.windows
CRASH_TIMES = {"6c6d727": "2026-12-26 11:22:41", "2156225": "2026-12-31 07:26:33"}


@pytest.fixture(params=CRASH_TIMES)
def release(request):
    return request.param


@pytest.fixture
def upgraded(untested, release):
    untested.fit(card(), card("NVIDIA GeForce RTX 4090", 89))
    shutil.copytree(Path(__file__).parent / f"samples/state-{release}", untested.home)
    return untested


def test_its_incidents_markers_and_tuning_hold(upgraded, release):
    report = upgraded.json("report")
    first, second = report["devices"]
    assert report["problems"] == []
    assert first["verdict"]["state"] == second["verdict"]["state"] == "safe_mode"
    assert f"{CRASH_TIMES[release]}, during a render, the machine went down in KSampler #3" in first["verdict"]["text"]
    assert "CUDA error 700 (an illegal memory access)" in second["verdict"]["text"]
    assert (first["size_rule"]["source"], first["size_rule"]["kernel"]) == ("tuned on this card", "portable_128")
    assert len(list(upgraded.home.glob("incidents/*"))) == 4 and not list(upgraded.home.glob("markers/*"))

    assert upgraded.json("reset")["done"]
    assert [device["verdict"]["state"] for device in upgraded.json("report")["devices"]] == ["untested"] * 2


def test_its_verdicts_count_for_the_kernel_build_that_they_name(upgraded):
    build = upgraded.json("report")["driver"]["kernel_build"]
    for path in list(upgraded.home.glob("verdicts/*")):
        path.rename(path.with_stem(f"{path.stem.rpartition('_')[0]}_{build}"))
    for device in upgraded.json("report")["devices"]:
        result = device["kernels"]["portable_128"]
        assert (result["state"], round(result["error_percent"], 1)) == ("passed", 1.7)


def test_each_of_its_records_gives_the_same_answers(upgraded):
    assert upgraded.json("analyze")["failure"]["answer"] == "reboot"
    analyses = [upgraded.json("analyze", record) for record in sorted(upgraded.home.glob("records/*"))]
    assert [each["failure"]["answer"] for each in analyses] == ["lost", "none", "fatal_error", "none", "reboot"]
    assert {each["int8_launched"]["answer"] for each in analyses} == {"yes"}
    assert {each["files"][0]["peaks"]["power_w"] for each in analyses} == {140}
    assert not any(each["files"][0]["not_understood"] for each in analyses)
    assert analyses[0]["aimdo_order"]["answer"] == "before"
