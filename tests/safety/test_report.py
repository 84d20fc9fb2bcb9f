import os
import re
import subprocess
import sys

import pytest
from fake_gpu import ROOT, card

from keel_attention import native
from keel_attention.diagnostics import privacy
from keel_attention.safety.fatal_errors import FATAL_ERRORS

NO_MODULE = """
from keel_attention import native
from keel_attention.diagnostics import analysis
native._import = lambda: (None, "is missing")
"""
LOSS = "safety.begin_prompt(); safety.note_node('KSampler #3'); launch(); make('lost'); safety.end_prompt()"


@pytest.mark.windows
def test_the_probe_reports_what_the_card_does_and_unknown_for_the_rest(gpu):
    device = gpu.device()
    expected = {
        "capability": "sm_120",
        "driver_model": "WDDM",
        "watchdog": True,
        "power_min_w": 150,
        "pcie_replays": None,
    }
    assert {key: device[key] for key in expected} == expected
    text = gpu.cli("report").stdout
    assert text.startswith("GPU 0 (NVIDIA GeForce RTX 5060 Ti): Ready")
    assert device["size_rule"]["summary"] in text
    assert all(part in text for part in ("range 150 W to 198 W", "replays unknown", "power cap", "610.88"))


@pytest.mark.parametrize(
    ("condition", "key", "value"), [("laptop", "power_limit_w", 115), ("old-nvml", "temperature_c", 78)]
)
def test_a_value_that_only_another_nvml_function_gives(gpu, condition, key, value):
    gpu.make(condition)
    assert gpu.device()[key] == value


def test_a_card_that_reports_nothing_is_unknown_and_not_lost(gpu):
    gpu.make("mute")
    gpu.run("safety.begin_prompt(); launch(); safety.end_prompt()")
    device = gpu.device()
    assert (device["power_w"], device["power_limit_w"], device["verdict"]["state"]) == (None, None, "ready")


def test_an_old_card_does_not_disable_a_good_one(gpu):
    gpu.fit(card(), card("NVIDIA GeForce GTX 1080", 61))
    assert gpu.cli("selftest", "--device", 1).returncode == 1
    assert [gpu.device(index)["verdict"]["state"] for index in (0, 1)] == ["ready", "unsupported"]
    assert gpu.launches() == set()


def test_turing_needs_tensor_cores(untested):
    names = ("NVIDIA GeForce RTX 2060", "Tesla T4", "NVIDIA GeForce GTX 1660 Ti", "NVIDIA T400")
    untested.fit(*(card(name, 75) for name in names))
    verdicts = [device["verdict"] for device in untested.json("report")["devices"]]
    assert [verdict["state"] for verdict in verdicts] == ["untested", "untested", "unsupported", "unsupported"]
    assert "tensor cores" in verdicts[2]["text"]


def test_a_driver_that_is_too_old_is_told_the_version_it_needs(gpu):
    gpu.fit(card(), driver="560.94", cuda=12060)
    verdict = gpu.device()["verdict"]
    assert verdict["state"] == "unsupported" and "580" in verdict["text"]


@pytest.mark.windows
def test_no_gpu_is_an_ordinary_answer(untested):
    untested.fit(init_error=100)
    result = untested.cli("report")
    assert result.returncode == 0 and result.stdout.startswith("No NVIDIA GPU") and "610.88" in result.stdout
    assert untested.run("safety.start_self_tests(); safety.begin_prompt(); say(report.notices())") == [[]]


def test_a_shell_sees_what_the_last_render_used(gpu):
    gpu.run("""
        safety.begin_prompt(); attend(); attend()
        gate.note_call(0, "pytorch", None, (1, 8, 77, 512), 0, "head size 512")
        safety.begin_prompt()
    """)
    usage = gpu.json("report")["last_render"]
    assert (usage["calls"], usage["fallbacks"]) == ({"int8": 2, "pytorch": 1}, {"head size 512": 1})
    assert f"peak scratch {usage['peak_scratch_bytes'] / 1e6:.1f} MB" in gpu.cli("report").stdout


def test_a_comparison_shows_figures_or_why_there_are_none(gpu):
    rows = [{"backend": "int8", "ms": 1.5, "error": 0.0165}, {"backend": "sage", "note": "out of memory"}]
    (text,) = gpu.run(f"say(report.build(comparison={rows}).text)")
    assert "1.5 ms, error 1.65%" in text and "out of memory" in text


@pytest.mark.windows
def test_the_report_names_no_user_and_no_home(gpu):
    home = gpu.folder / "Zoë Smith"
    home.write_text("a file in the way", encoding="utf-8")
    gpu.env |= {"HOME": str(home), "USERPROFILE": str(home), "KEEL_HOME": str(home / "keel")}
    (report,) = gpu.run(r"""
        safety.begin_prompt()
        gate.note_call(0, "pytorch", None, (), 0, r"no C:\Users\bob\x.pyd, /mnt/Zo" + "\xeb Smith/y")
        built = report.build({"ComfyUI": "/home/carol/ComfyUI"})
        say(built.text + json.dumps(built.data))
    """)
    assert "cannot write" in report
    assert not any(private in report for private in ("Smith", "bob", "carol", gpu.folder.name))


def test_nothing_that_users_post_holds_a_cards_uuid(gpu):
    gpu.fit(card(), card())
    gpu.run(LOSS)
    gpu.reboot()
    next(gpu.home.glob("verdicts/*")).write_text("{", encoding="utf-8")  # Its name holds the UUID.
    report, analysis = (
        gpu.cli(command).stdout + gpu.cli(command, "--json").stdout for command in ("report", "analyze")
    )
    assert "is damaged" in report and "is missing since" not in report
    assert all("abab" not in text and "-pl 150 -i 1`" in text for text in (report, analysis))


def test_without_the_native_module_every_call_still_answers(untested):
    text, reason = untested.run("""
        from keel_attention import native
        def missing():
            raise errors.NativeUnavailable("Run install.py.")
        native.load = missing
        safety.start_self_tests(); safety.wait_for_self_tests(0); safety.begin_prompt(); safety.note_log("x")
        safety.note_node("x"); safety.end_prompt(); report.notices(); safety.usage(); history.flight(); safety.reset()
        say(report.build().text); say(safety.safe_mode_reason(0))
    """)
    assert text.startswith("PyTorch attention only. Run install.py.") and reason is None


def test_without_the_native_module_the_report_and_analyze_still_read_the_folder(gpu):
    gpu.run(LOSS)
    text, analysis = gpu.run(NO_MODULE + "say(report.build().text); say(analysis.analyze([]))")
    assert "stopped answering in KSampler #3" in text.partition("\n")[0]
    assert "install.py" in text and "calls on comfy kitchen: 1" in text
    assert (analysis["failure"]["answer"], analysis["int8_launched"]["answer"]) == ("lost", "yes")


def test_without_the_native_module_a_render_that_was_cut_short_gets_no_all_clear(gpu):
    gpu.run("safety.begin_prompt(); launch(); os._exit(0)")
    gpu.reboot()
    text, analysis = gpu.run(NO_MODULE + "say(report.build().text); say(analysis.analyze([]))")
    assert "was cut short" in text and analysis["failure"]["answer"] == "unknown"


def test_the_module_and_python_agree_on_the_fatal_errors():
    assert {code for code in range(1000) if native.load().is_fatal(code)} == FATAL_ERRORS.keys() >= {700, 999}


def test_the_first_line_is_the_gravest_news_of_any_card(gpu):
    gpu.fit(card(), card("NVIDIA GeForce RTX 5080 Laptop GPU"))
    gpu.run("safety.begin_prompt(); launch(1); make('lost', 1)")
    gpu.make("lost", 1, on=False)
    text = gpu.cli("report").stdout
    assert text.startswith("GPU 1 (NVIDIA GeForce RTX 5080 Laptop GPU): Safe mode") and "nothing to do" not in text
    assert "`nvidia-smi -lgc 0," in text and "-pl" not in text


def test_a_render_that_keel_did_not_see_is_the_first_line(gpu):
    gpu.run("safety.begin_prompt(); safety.note_unobserved('a later node replaced it'); safety.begin_prompt()")
    text = gpu.cli("report").stdout
    assert "a later node replaced it" in text.partition("\n")[0] and "nothing to do" not in text


def test_names_cannot_steer_the_terminal_or_forge_a_line(gpu):
    gpu.fit(card("RTX\x1b[2J\nReady"))
    gpu.run(LOSS.replace("KSampler #3", r"K\x1b[2J\nReady"))
    gpu.reboot()
    for command in ("report", "analyze"):
        text = gpu.cli(command).stdout
        assert "[2J" in text and "\x1b" not in text and "\nReady" not in text


@pytest.mark.skipif(sys.platform == "win32", reason="runs the commands in sh")
@pytest.mark.parametrize("folder", ["home/alice/Comfy UI", "mnt/data/alice/it's", "opt/Alice"])
def test_the_printed_commands_run_when_pasted(gpu, folder):
    python = gpu.folder / folder / "python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    gpu.run(LOSS)
    gpu.reboot()
    gpu.env |= {"HOME": str(gpu.folder / "home/alice"), "USER": "alice"}
    for command in ("report", "analyze"):
        text = subprocess.check_output([python, ROOT / "keel.py", command], env=gpu.env, encoding="utf-8")
        assert "alice" not in text
        printed = re.search(r"`([^`]* soak)`", text)[1]
        assert "--seconds" in subprocess.check_output(printed + " --help", shell=True, env=gpu.env, encoding="utf-8")


@pytest.mark.windows
@pytest.mark.parametrize(
    ("path", "printed"),
    [
        (r"C:\Users\Zoë Smith\Comfy\python.exe", r'"%USERPROFILE%\Comfy\python.exe"'),
        (r"D:\zoë smith\R&D\python.exe", r'"D:\%USERNAME%\R&D\python.exe"'),
        (r"D:\Comfy\python.exe", r"D:\Comfy\python.exe"),
    ],
)
def test_a_windows_command_names_no_user(monkeypatch, path, printed):
    monkeypatch.setattr(os, "environ", {"USERPROFILE": r"C:\Users\Zoë Smith", "USERNAME": "Zoë Smith"})
    assert privacy.anonymous_argument(path, windows=True) == printed
