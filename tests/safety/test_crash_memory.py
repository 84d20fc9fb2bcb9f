import json
import shutil
import sys

import pytest
from fake_gpu import card

RENDER = "safety.begin_prompt(); safety.note_node('KSampler #3'); say(launch()); input(); safety.end_prompt()"
NEXT_RENDER = "safety.begin_prompt(); say(guarded()); say(' '.join(report.notices())); safety.end_prompt()"
TORCH_700 = "CUDA error: an illegal memory access was encountered\\nCUDA kernel errors might be asynchronously reported"
SAY_FAULT = """
        try:
            with safety.unguarded():
                guarded()
        except errors.DeviceFault as fault:
            say(str(fault))
"""


def interrupt(gpu, script=RENDER, how="kill"):
    with gpu.start(script) as process:
        process.stdout.readline()
        getattr(process, how)()


@pytest.mark.windows
def test_a_lost_card_costs_one_render_until_reset(gpu):
    backend, fault = gpu.run("""
        safety.begin_prompt()
        safety.note_node("KSampler #3")
        say(attend())
        make("lost")
        await_incident()
        try:
            with safety.unguarded():
                attend()
        except errors.DeviceFault as fault:
            say(str(fault))
    """)
    assert backend == "int8" and "Reboot" in fault
    gpu.reboot()
    *renders, message, lifted = gpu.run("""
        def render():
            with safety.recording("render"):
                say([attend(), " ".join(report.notices())])
        render(); render()
        verdicts = {path: path.read_bytes() for path in safety.home().glob("verdicts/*")}
        say(safety.reset()[1])
        for path, content in verdicts.items():  # Spares a second self-test.
            path.write_bytes(content)
        render()
    """)
    parts = ("stopped answering in KSampler #3", "Keel's portable", "nvidia-smi -pl 150", "keel precise", " reset`")
    assert all(backend == "pytorch" and part in notice for backend, notice in renders for part in parts)
    assert message.startswith("Safe mode is lifted") and lifted == ["int8", ""]


def test_a_loss_that_nvml_notices_after_the_prompt_failed_still_counts(gpu):
    assert gpu.run("""
        safety.begin_prompt()
        launch()
        safety.end_prompt("Fault failed: 2")
        make("lost")
        say(await_incident()["safe_mode"])
    """) == [True]


def test_a_loss_during_text_encoding_on_a_second_queue_is_not_laid_on_int8(gpu):
    gpu.run("""
        safety.begin_prompt(); launch(); safety.end_prompt()
        safety.begin_prompt(); safety.note_node("CLIPTextEncode #6"); make("lost"); safety.end_prompt("boom")
    """)
    gpu.reboot()
    incident = gpu.json("report")["last_incident"]
    assert (incident["kind"], incident["node"], incident["safe_mode"]) == ("device_lost", "CLIPTextEncode #6", False)
    int8 = gpu.json("analyze")["int8_launched"]
    assert int8["answer"] == "no" and "earlier in the same process" in int8["text"]
    assert gpu.run(NEXT_RENDER)[0] is False


@pytest.mark.parametrize(
    "failure",
    [
        "gate.note_fault(0, 700)",
        f"make('faulted'); safety.note_log('!!! Exception during processing !!! {TORCH_700}')",
        "make('faulted'); safety.end_prompt('words that Keel does not know')",
        "safety.end_prompt(); gate.note_fault(0, 700)",
    ],
)
def test_error_700_asks_for_a_restart_and_then_means_safe_mode(gpu, failure):
    (fault,) = gpu.run(f"""
        safety.begin_prompt()
        launch()
        {failure}
        safety.begin_prompt()
        {SAY_FAULT}
    """)
    assert "CUDA error 700" in fault and "Restart" in fault
    gpu.make("faulted", on=False)
    backend, notice = gpu.run(NEXT_RENDER)
    assert backend is True and "CUDA error 700" in notice


@pytest.mark.oldest_torch
def test_a_repeated_call_asks_the_gate_each_time(gpu):
    script = """
        import torch
        from keel_attention import attend
        from keel_attention.call import layouts
        layouts.gpu_index = lambda tensor: 0
        q = torch.randn(1, 2, 64, 64)
        def in_int8():
            try:
                return not torch.equal(attend(q, q, q, backend="int8"), attend(q, q, q, backend="pytorch"))
            except errors.DeviceFault:
                return "fault"
        safety.begin_prompt()
        say(in_int8())
        with safety.unguarded():
            say(in_int8())
        say(in_int8())
        gate.note_fault(0, 700)
        say(in_int8())
    """
    assert gpu.run(script) == [True, True, True, "fault"]
    assert gpu.run(script) == [False, True, False, "fault"], "safe mode, after that fault"


def test_a_line_that_quotes_an_error_does_not_end_a_healthy_render(gpu):
    lines = [TORCH_700, "!!! Exception during processing !!! CUDA error: unknown error", "aimdo: CUDA API FAILED (999)"]
    lines += ["NVML: GPU is lost", "GPU 0 is unusable after CUDA error 700"]
    script = f"safety.begin_prompt(); attend()\nfor line in {lines}: safety.note_log(line); say(attend())"
    assert gpu.run(script) == ["int8"] * len(lines)
    assert gpu.json("report")["last_incident"] is None
    assert "the driver did not confirm" in gpu.json("analyze")["failure"]["text"]


def test_an_error_that_names_no_card_is_laid_on_the_one_that_has_it(gpu):
    gpu.fit(card(), card(), card())
    script = f"""
        safety.begin_prompt(); launch(0); launch(1)
        make("faulted", 1); make("faulted", 2); make("idle", 2)
        safety.note_log('{TORCH_700}')
        say([device["verdict"]["state"] == "faulted" for device in report.build().data["devices"]])
    """
    assert gpu.run(script) == [[False, True, False]]


def test_an_incident_names_a_foreign_kernel_and_spares_the_other_card(gpu):
    gpu.fit(card(), card())
    gpu.run("""
        safety.begin_prompt(); launch(0); launch(1)
        make("lost", 1)
    """)
    gpu.make("lost", 1, on=False)
    spared, blamed = gpu.run("say(safety.safe_mode_reason(0)); say(safety.safe_mode_reason(1))")
    assert spared is None and "safe mode" in blamed
    verdict = gpu.device(1)["verdict"]
    assert "comfy kitchen" in verdict["text"]
    assert "nvidia-smi -pl 150 -i 0`" in " ".join(verdict["next_steps"])


@pytest.mark.windows
def test_a_killed_process_is_reported_once_and_not_penalised(gpu):
    interrupt(gpu)
    backend, notice = gpu.run(NEXT_RENDER)
    assert backend is False and "ended without finishing in KSampler #3" in notice
    gpu.reboot()
    assert gpu.run(NEXT_RENDER) == [False, ""]


@pytest.mark.windows
def test_a_marker_that_outlives_a_reboot_means_safe_mode(gpu):
    interrupt(gpu)
    gpu.reboot()
    backend, notice = gpu.run(NEXT_RENDER)
    assert backend is True and "the machine went down" in notice
    assert gpu.json("analyze")["failure"]["answer"] == "reboot"
    assert gpu.run("with safety.unguarded(): say(guarded())") == [False]


def test_a_reboot_before_any_int8_launch_costs_nothing(gpu):
    interrupt(gpu, "safety.begin_prompt(); say(0); input()")
    gpu.reboot()
    backend, notice = gpu.run(NEXT_RENDER)
    assert backend is False and "No INT8 attention kernel had launched" in notice


@pytest.mark.skipif(sys.platform == "win32", reason="terminate() gives no notice there")
def test_a_closed_console_is_not_penalised_even_after_a_reboot(gpu):
    interrupt(gpu, how="terminate")
    gpu.reboot()
    backend, notice = gpu.run(NEXT_RENDER)
    assert backend is False and "ended without finishing" in notice
    assert list(gpu.home.glob("markers/*")) == []


@pytest.mark.windows
def test_a_process_that_died_with_its_card_is_an_incident_before_any_reboot(gpu):
    interrupt(gpu)
    gpu.make("lost")
    gpu.fit(init_error=100)
    assert "is missing since the last incident" in gpu.cli("report").stdout
    gpu.fit(card())
    gpu.reboot()
    assert gpu.run(NEXT_RENDER)[0] is True


@pytest.mark.windows
@pytest.mark.parametrize("ending", ["safety.end_prompt()", "safety.end_prompt('CUDA error: out of memory')", "pass"])
def test_cancel_an_ordinary_error_and_an_orderly_exit_are_nothing(gpu, ending):
    gpu.run(f"safety.begin_prompt(); launch(); {ending}")
    gpu.reboot()
    assert gpu.run(NEXT_RENDER) == [False, ""]
    assert gpu.json("report")["last_incident"] is None


@pytest.mark.windows
def test_a_second_live_process_is_nothing(gpu):
    with gpu.start(RENDER) as first:
        first.stdout.readline()
        assert gpu.run(NEXT_RENDER) == [False, ""]
        (marker,) = gpu.home.glob("markers/*.json")
        assert json.loads(marker.read_bytes())["devices"][0]["int8"]["by"] == "comfy kitchen"
        first.communicate("\n")
    assert list(gpu.home.glob("markers/*")) == []
    assert gpu.json("report")["last_incident"] is None


@pytest.mark.windows
def test_a_reset_from_a_shell_reaches_a_running_host(gpu):
    interrupt(gpu)
    gpu.reboot()
    with gpu.start("safety.begin_prompt(); say(guarded()); input(); safety.begin_prompt(); say(guarded())") as host:
        assert json.loads(host.stdout.readline()) is True
        gpu.cli("reset")
        assert json.loads(host.communicate("\n")[0]) is False


@pytest.mark.windows
def test_an_incident_in_another_process_reaches_a_running_host(gpu):
    script = "say(guarded()); input(); safety.begin_prompt()\nwith safety.unguarded(): guarded()\nsay(guarded())"
    with gpu.start(script) as host:
        assert json.loads(host.stdout.readline()) is False
        gpu.run("safety.begin_prompt(); launch(); gate.note_fault(0, 700)")
        assert json.loads(host.communicate("\n")[0]) is True


def test_recording_opens_a_prompt_only_when_none_is_open(gpu):
    assert gpu.run(f"""
        def markers():
            return len(list(safety.home().glob("markers/*.json")))
        with safety.recording("render"):
            with safety.recording("tuning"):
                say(markers())
            say(markers())
        say(markers())
        try:
            with safety.recording("tuning"):
                launch()
                make("faulted")
                raise RuntimeError('{TORCH_700}')
        except RuntimeError:
            incident = report.build().data["last_incident"]
            say([markers(), incident["activity"], incident["safe_mode"]])
    """) == [1, 1, 0, [0, "tuning", True]]


@pytest.mark.parametrize(
    "events",
    ["{unseen}; make('lost'); os._exit(0)", "make('lost'); gate.note_fault(0, 999); {unseen}; safety.end_prompt()"],
    ids=["before-the-crash", "after-the-fault"],
)
def test_int8_is_never_cleared_for_attention_that_keel_did_not_see(gpu, events):
    gpu.run("safety.begin_prompt(); " + events.format(unseen="safety.note_unobserved('a later node replaced it')"))
    gpu.reboot()
    text = gpu.json("report")["last_incident"]["text"]
    assert "a later node replaced it" in text and "No INT8" not in text
    int8 = gpu.json("analyze")["int8_launched"]
    assert int8["answer"] == "unknown" and "a later node replaced it" in int8["text"]


def test_a_loss_outranks_any_number_of_later_closed_consoles(gpu):
    gpu.run("safety.begin_prompt(); safety.note_node('CLIPTextEncode #6'); make('lost'); await_incident(); os._exit(0)")
    gpu.reboot()
    interrupt(gpu)
    first_line = gpu.cli("report").stdout.partition("\n")[0]
    assert "stopped answering in CLIPTextEncode #6" in first_line and "nothing to do" not in first_line

    gpu.cli("reset")
    closed = max(gpu.home.glob("incidents/*"))
    for later in range(12):
        shutil.copy(closed, closed.with_name(f"30000101-{later:09}-00000000_0.json"))
    gpu.run("for _ in range(12): safety.begin_prompt()")
    report, analysis = gpu.json("report"), gpu.json("analyze")
    assert report["last_incident"]["kind"] == "device_lost" and "stopped" not in report["devices"][0]["verdict"]["text"]
    assert analysis["failure"]["answer"] == "lost" and analysis["files"][0]["not_understood"] == []
    assert len(list(gpu.home.glob("incidents/*"))) == 11


SHUTDOWN, SIGN_OUT = ("EventLog", 6006), ("Microsoft-Windows-Winlogon", 7002)
CRASH, OTHER = ("Microsoft-Windows-Kernel-Power", 41), ("nvlddmkm", 13)


@pytest.mark.windows
@pytest.mark.parametrize(
    ("events", "safe_mode"),
    [([SHUTDOWN, CRASH], False), ([SIGN_OUT], False), ([OTHER, CRASH, SHUTDOWN], True), ([], True)],
    ids=["shutdown", "fast-startup", "crash", "no-log"],
)
def test_windows_own_log_tells_a_shutdown_from_a_crash(gpu, events, safe_mode):
    interrupt(gpu)
    gpu.reboot()
    assert gpu.run(with_windows_log(events) + "say(guarded())") == [safe_mode]


def with_windows_log(events):
    form = "<Event xmlns='x'><System><Provider Name='{}'/><EventID>{}</EventID></System></Event>"
    wevtutil = f"print({''.join(form.format(*event) for event in events)!r})"
    return f"safety.state.shutdowns.WEVTUTIL = [sys.executable, '-c', {wevtutil!r}]; "


def test_a_shutdown_does_not_excuse_a_card_that_had_stopped_answering(gpu):
    interrupt(gpu, "safety.begin_prompt(); launch(); make('silent'); await_samples(22); say(0); input()")
    gpu.reboot()
    gpu.make("silent", on=False)
    assert gpu.run(with_windows_log([SHUTDOWN]) + "say(guarded())") == [True]
