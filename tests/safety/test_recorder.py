import json

import pytest

AIMDO = "safety.note_log('aimdo: src/model-vbar.c:403:ERROR:VRAM Allocation failed')"


@pytest.mark.windows
def test_the_record_holds_samples_and_what_was_going_on(gpu):
    (flight,) = gpu.run("""
        safety.begin_prompt()
        safety.note_node("KSampler #3")
        attend()
        await_samples(3)
        safety.end_prompt()
        say(history.flight())
    """)
    assert [event["type"] for event in flight["events"]] == ["node", "attention", "int8", "end"]
    assert flight["samples"][0] | {"seconds": 0} == {
        "seconds": 0, "device": 0, "power_w": 140, "temperature_c": 79, "clock_mhz": 2700, "memory_mib": 9216
    }  # fmt: skip
    (record,) = gpu.home.glob("records/*")
    sample = [entry for entry in map(json.loads, record.read_bytes().splitlines()) if entry["type"] == "sample"][-1]
    assert (sample["node"], sample["backend"], sample["shape"]) == ("KSampler #3", "int8", [1, 2, 2, 16, 16, 64])


@pytest.mark.parametrize(
    ("events", "order"), [(f"{AIMDO}; make('lost')", "before"), (f"make('lost'); {AIMDO}", "after")]
)
@pytest.mark.parametrize(("call", "launched"), [("launch()", "yes"), ("pass", "no")])
def test_the_record_answers_both_open_questions(gpu, events, order, call, launched):
    gpu.run(f"safety.begin_prompt(); {call}; {events}; safety.end_prompt()")
    gpu.reboot()
    (record,) = gpu.home.glob("records/*")
    with record.open("ab") as file:
        file.write(b'{"type":"sam' + bytes(300))  # As a power cut leaves it.
    for analysis in (gpu.json("analyze"), gpu.json("analyze", record)):
        answers = [analysis[question]["answer"] for question in ("failure", "int8_launched", "aimdo_order")]
        assert answers == ["lost", launched, order]
        assert "nvidia-smi -pl 150`" in " ".join(analysis["next_steps"])


def test_a_card_that_reports_nothing_is_not_taken_for_lost_from_the_start(gpu):
    gpu.make("mute")
    gpu.run("""
        safety.begin_prompt()
        await_samples(1)
        launch()
        make("lost")
    """)
    analysis = gpu.json("analyze")
    assert (analysis["failure"]["answer"], analysis["int8_launched"]["answer"]) == ("lost", "yes")


@pytest.mark.windows
def test_a_long_record_is_bounded_and_still_knows_of_the_first_launch(gpu):
    gpu.run("""
        safety.begin_prompt()
        launch()
        safety.note_log("VRAM Allocation failed")
        for line in range(20_000):
            safety.note_log(f"{line} " + "x" * 1000)
        make("lost")
    """)
    records = sorted(gpu.home.glob("records/*"))
    assert len(records) == 2 and all(path.stat().st_size < 2.1 * 2**20 for path in records)
    for analysis in (gpu.json("analyze"), gpu.json("analyze", records[1]), gpu.json("analyze", *records)):
        assert analysis["int8_launched"]["answer"] == "yes" and len(analysis["files"]) == 1
        assert "the record's start was dropped" in analysis["aimdo_order"]["text"]


@pytest.mark.windows
def test_old_records_go_but_an_incidents_stays(gpu):
    gpu.run("safety.begin_prompt(); launch(); gate.note_fault(0, 700)")
    (kept,) = gpu.home.glob("records/*")
    gpu.run("for _ in range(30): safety.begin_prompt()")
    assert kept.exists() and len(list(gpu.home.glob("records/*"))) <= 13
