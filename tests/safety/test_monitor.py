"""NVML is asked from a child process, whose failures cost nothing and which outlives its parent."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import pytest
from fake_gpu import ROOT, card

from keel_attention.safety.child import Child

KILLED = "safety.begin_prompt(); launch(); await_samples(1); os._exit(0)"
ASK_NO_MORE = "safety.state.monitor()._lock.acquire()"  # From then on, only the monitor process can see a loss.
PAST_THE_AFTERMATH = 3.2  # In seconds.


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.windows
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's list of loaded libraries")
def test_nvml_is_never_loaded_into_the_host(gpu):
    (power, libraries) = gpu.run("""
        safety.begin_prompt(); launch(); safety.note_log("VRAM Allocation failed"); safety.end_prompt()
        say(report.build().data["devices"][0]["power_w"]); say(open("/proc/self/maps").read())
    """)
    assert power == 140 and "libcuda" in libraries and "libnvidia-ml" not in libraries


@pytest.mark.parametrize(("trouble", "noted"), [("silent", None), ("hanging", "no answer"), ("crashing", "crashed")])
def test_nvml_in_trouble_is_no_loss_until_cuda_agrees(gpu, trouble, noted):
    guarded, events, kind = gpu.run(f"""
        vars(monitor).update(USUAL_LIMITS)
        safety.begin_prompt(); launch(); make({trouble!r})
        safety.note_log("VRAM Allocation failed")
        await_samples(22)
        say(guarded()); say(history.flight()["events"])
        make("lost")
        while not any(event["type"] == "lost" for event in history.flight()["events"]):
            time.sleep(0.1)
        safety.end_prompt()
        say(await_incident()["kind"])
    """)
    assert not guarded and not any(event["type"] in ("lost", "fatal") for event in events)
    assert noted is None or any(event["type"] == "sampler" and noted in event["text"] for event in events)
    assert kind == "device_lost"


@pytest.mark.windows
def test_a_child_is_understood_whatever_the_code_page(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    child = Child("report(input() + ' \\u6a21'); report(None)")
    child.send("Jörg's 模型")
    assert child.receive(120).strip() == "Jörg's 模型 模"
    assert child.receive(120) == "" and "TypeError" in child.ending()  # The traceback is no report.


@pytest.mark.windows
def test_a_child_does_not_work_in_keels_folder(monkeypatch):
    monkeypatch.chdir(ROOT)
    child = Child("import os; report(os.getcwd())")
    assert os.path.samefile(child.receive(120).strip(), os.path.dirname(sys.executable))


def test_free_memory_is_nvmls_or_unknown(gpu):
    script = "say(safety.free_memory(0)); say(safety.free_memory(1)); make('mute'); say(safety.free_memory(0))"
    assert gpu.run(script) == [7 << 30, None, None]


def test_a_host_that_stands_still_does_not_blame_nvml(gpu):
    (flight,) = gpu.run("""
        monitor.SAMPLE_SECONDS = 6
        safety.begin_prompt(); make("hanging")
        time.sleep(0.5)  # For a request to go out.
        make("hanging", on=False); stand_still(6)
        await_samples(2)
        say(history.flight())
    """)
    assert flight["events"] == [] and {sample["power_w"] for sample in flight["samples"]} == {140}


@pytest.mark.windows
def test_a_monitor_that_crashed_is_started_again(gpu):
    assert gpu.run("""
        monitor.RESTART_SECONDS = 0
        safety.begin_prompt(); make("crashing")
        say(report.build().data["problems"][0].partition(" (")[0])
        make("crashing", on=False)
        while report.build().data["devices"][0].get("power_w") != 140:
            time.sleep(0.1)
    """)[0].startswith("The cards' sensors cannot be read")


def test_one_nvml_error_after_a_killed_process_is_no_loss(gpu):
    gpu.run(KILLED)
    gpu.make("silent")
    assert gpu.run("say(guarded())") == [False]


def test_a_process_that_is_killed_long_before_a_shutdown_is_no_crash(gpu):
    gpu.run(KILLED)
    wait_for(lambda: list(gpu.home.glob("markers/*.outlived")))
    gpu.reboot(at_once=False)
    assert gpu.run("say(guarded())") == [False]
    assert list(gpu.home.glob("markers/*")) == []


def assert_a_loss_is_recorded(gpu, record):
    wait_for(lambda: b'"lost"' in record.read_bytes())
    gpu.reboot(at_once=False)
    incident = gpu.json("report")["last_incident"]
    assert (incident["kind"], incident["safe_mode"]) == ("device_lost", True)


@pytest.mark.windows
def test_a_loss_that_follows_the_death_of_the_process_is_recorded(gpu):
    gpu.run(f"safety.begin_prompt(); launch(); await_samples(1); {ASK_NO_MORE}; make('lost'); os._exit(0)")
    (record,) = gpu.home.glob("records/*")
    assert_a_loss_is_recorded(gpu, record)
    assert json.loads(next(line for line in record.read_bytes().splitlines() if b'"lost"' in line))["aftermath"]


def test_a_loss_counts_though_the_monitor_was_held_up_for_the_whole_aftermath(gpu):
    gpu.fit(card(), card())
    gpu.run(f"safety.begin_prompt(); launch(); {ASK_NO_MORE}; make('hanging', 1); os._exit(0)")
    (record,) = gpu.home.glob("records/*")
    wait_for(lambda: b'"aftermath"' in record.read_bytes())  # The first card has answered.
    time.sleep(PAST_THE_AFTERMATH)
    gpu.make("lost")
    gpu.make("hanging", 1, on=False)
    assert_a_loss_is_recorded(gpu, record)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
def test_a_loss_counts_though_the_host_was_frozen_for_the_whole_aftermath(gpu):
    script = """
        import signal
        safety.begin_prompt(); launch(); safety.end_prompt("boom")
        os.kill(os.getpid(), signal.SIGSTOP)
        await_incident()
    """
    with gpu.start(script) as host:
        os.waitpid(host.pid, os.WUNTRACED)
        time.sleep(PAST_THE_AFTERMATH)
        gpu.make("lost")
        host.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            host.wait(120)
        host.kill()
    assert_a_loss_is_recorded(gpu, *gpu.home.glob("records/*"))
