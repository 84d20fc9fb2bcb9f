"""The samples are made up, in the formats that ComfyUI and nvidia-smi write."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fake_gpu import ROOT, card

SAMPLES = Path(__file__).parent / "samples"
LOG = (SAMPLES / "comfyui.txt").read_text(encoding="utf-8")
CSV = (SAMPLES / "nvidia-smi.csv").read_text(encoding="utf-8")
LOST_LINE = CSV.splitlines()[-1]
UNTIMED_LOG = re.sub(r"(?m)^\[.*?\] ", "", LOG)
AIMDO_LINE = "aimdo: src/model-vbar.c:403:ERROR:VRAM Allocation failed"


def answers(analysis):
    return tuple(analysis[question]["answer"] for question in ("failure", "aimdo_order"))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([LOG, CSV], ("lost", "after")),
        ([CSV, LOG.replace("08.640", "04.640")], ("lost", "before")),
        ([LOG.replace("08.640", "05.640"), CSV], ("lost", "unknown")),
        ([LOG.replace("08.640", "05"), CSV], ("lost", "unknown")),
        ([LOG.replace("21:04:08.640", "19:04:08.640"), CSV], ("lost", "absent")),
        ([UNTIMED_LOG, CSV], ("lost", "unknown")),
        ([CSV], ("lost", "unknown")),
        ([LOG], ("unknown", "no_loss")),
        ([LOG, CSV.replace(LOST_LINE, "")], ("unknown", "no_loss")),
        ([f"{AIMDO_LINE}\n{LOST_LINE}"], ("lost", "unknown")),
        ([f"RuntimeError: CUDA error: unknown error\n{AIMDO_LINE}"], ("probably_lost", "after")),
        (["RuntimeError: CUDA error: misaligned address"], ("fatal_error", "absent")),
    ],
)
def test_the_order_is_given_only_when_the_files_show_it(analyze, texts, expected):
    analysis = analyze(*texts)
    assert answers(analysis) == expected
    assert analysis["int8_launched"]["answer"] == "unknown"


@pytest.mark.windows
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(analyze, encoding):
    texts = [text.replace("\n", "\r\n") for text in ("D:\\Zoë\n" + LOG, CSV)]
    assert answers(analyze(*texts, encoding=encoding)) == ("lost", "after")


@pytest.mark.parametrize(
    "table",
    [
        re.sub(r" (W|MHz|MiB)\b", "", CSV),
        CSV.split("\n", 1)[1].replace(" 180.00 W, 150.00 W,", ""),
        "PS C:\\> nvidia-smi --query-gpu=timestamp,power.draw,temperature.gpu --format=csv -l 1\n\n" + CSV,
        re.sub(r"(\d)\.(\d)", r"\1,\2", CSV.replace(", ", ";")),
        CSV.replace("2026/08/16 21", "8/16/2026 9").replace(".120,", " PM,"),
        CSV.replace("\n2026", "\n" + CSV.splitlines()[0] + "\n2026"),
        CSV.replace(LOST_LINE, "2026/08/16 21:04:06.120" + ", [GPU is lost]" * 7),
        CSV.replace(LOST_LINE, "2026/08/16 21:04:06.120" + ", [Unknown Error]" * 7),
        CSV.replace(LOST_LINE, LOST_LINE + "," * 7),
    ],
    ids=[
        "nounits",
        "noheader",
        "pasted",
        "semicolons",
        "us-dates",
        "repeated-header",
        "lost-cells",
        "unknown-cells",
        "padded",
    ],
)
def test_tables_as_users_make_them(analyze, table):
    analysis = analyze(LOG, table)
    assert answers(analysis) == ("lost", "after")
    assert analysis["files"][0]["peaks"]["power_w"] == 140.44 and "21:04:05" in analysis["failure"]["text"]


@pytest.mark.windows
@pytest.mark.parametrize(
    "log",
    [
        re.sub(r"\.(\d{3})\] ", r",\1] \033[1m\033[31m[ERROR]\033[0m ", LOG),
        re.sub(r"\[(\S+) (\S+)\] ", r"\1T\g<2>000 - ", LOG).replace("\n2026", "2026"),
    ],
    ids=["file-handler", "error-report"],
)
def test_logs_as_comfyui_writes_them(analyze, log):
    assert answers(analyze(log, CSV)) == ("lost", "after")


def test_another_cards_samples_are_no_sign_of_life(analyze):
    rows = [f"2026/08/16 21:04:0{second}.120, {index}, 100 W" for second in range(10) for index in (0, 1)]
    rows = [row.replace("1, 100 W", "1, [GPU is lost]") if number > 10 else row for number, row in enumerate(rows)]
    table = "\n".join(["timestamp, index, power.draw [W]", *rows])
    assert answers(analyze(LOG, table)) == ("lost", "after")


@pytest.mark.parametrize(
    ("limits", "advice"),
    [
        ("180.00 W, 150.00 W", "-pl 150`"),
        ("575.00 W, 400.00 W", "-pl 477`"),
        ("300.00 W, 280.00 W", "-pl 280`"),
        ("[N/A], [N/A]", "-pl WATTS"),
    ],
)
def test_the_power_limit_is_83_percent_within_the_range(analyze, limits, advice):
    assert advice in analyze(CSV.replace("180.00 W, 150.00 W", limits))["text"]


def test_this_machine_supplies_the_range_only_of_the_same_card(untested, save):
    paths = save(LOG + LOST_LINE)
    untested.fit(card())
    assert "-pl 150`" in untested.cli("analyze", *paths).stdout
    untested.fit(card("NVIDIA GeForce RTX 4090", 89))
    assert "-pl WATTS" in untested.cli("analyze", *paths).stdout


@pytest.mark.windows
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (CSV.splitlines()[0], "no rows"),
        (b"ElfFile" + bytes(99), "save the events as text"),
        (b"PAGEDU64" + bytes(99), "crash dump"),
        (CSV.replace("2026/08/16", "01/02/2026"), "line 2: '01/02/2026' could be day or month first"),
        (CSV.replace("2026/08/16 21:", ""), "line 2: '04:02.120' is not a date and time"),
        ('{"type": "begin", "time": 1, "version": 2}', "another version"),
        ("9999-12-31T23:59:59-12:00 got prompt", "cannot read"),
    ],
    ids=["empty", "header-only", "evtx", "dump", "ambiguous-date", "spreadsheet-time", "newer", "last-date"],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(analyze, content, cause):
    error = analyze(content)["error"]
    assert cause in error and "0.txt" in error


@pytest.mark.parametrize("number", ["9" * 400, "-" + "9" * 4400, "1e999", "NaN"], ids=lambda text: text[:5])
def test_a_number_that_no_double_holds_costs_only_itself(analyze, number):
    sample = '{"type": "sample", "state": "%s", "time": %s, "power_w": %s, "temperature_c": %s}'
    rows = [("ok", 1, 140, 60), ("ok", 2, number, 79), ("ok", number, 150, 90), ("lost", 3, "null", "null")]
    record = "\n".join(sample % row for row in rows) + '\n{"torn": ' + "[" * 100_000
    table = CSV.replace("name", "index").replace("NVIDIA GeForce RTX 5060 Ti", number).replace("140.44", number)
    for text, peak in ((record, 140), (table, 121.05)):
        analysis = analyze(text)
        assert analysis["failure"]["answer"] == "lost"
        assert analysis["files"][0]["peaks"] == {"power_w": peak, "temperature_c": 79}


def test_a_file_with_nothing_known_in_it_does_not_show_that_aimdos_line_is_absent(analyze):
    assert answers(analyze("hello")) == ("unknown", "unknown")


@pytest.mark.parametrize(
    "text",
    [
        LOG + CSV,
        CSV + LOG,
        "Power draw\nPower limit (default), test 1\n" + "a note\n" * 60 + CSV + LOG,
        re.sub(r"(?m)^(.+)$", r'"\1"', CSV + LOG),
        re.sub(r"(?m)^", "> ", CSV + LOG),
        CSV + re.sub(r"(?m)^", "\t", LOG),
        CSV + 'Memory used (MB): 12\n{"type": "status", "time": 1}\n8/9/2026 10:00 AM a note\n' + LOG,
        CSV + LOG.replace("\n[2026-08-16 21:04:08.640]", "\n 0%| | 0/6 [00:00<?, ?it/s][2026-08-16 21:04:08.640]"),
        CSV + LOG.replace("Allocation failed", "Alloca\ntion failed"),
        CSV + LOG.replace("Allocation failed", "Allocation\nfailed"),
        ("启动".encode("gbk") * 900 + f"\n{CSV}{LOG}".encode()),
    ],
    ids=[
        "log-first",
        "table-first",
        "titles",
        "quoted",
        "reply",
        "tabs",
        "strays",
        "bar",
        "cut",
        "wrapped",
        "gbk",
    ],
)
def test_no_part_of_a_mixed_or_mangled_file_is_dropped(analyze, text):
    analysis = analyze(text)
    assert answers(analysis) == ("lost", "after")
    assert "21:04:08.640" in analysis["aimdo_order"]["text"] and "21:04:05.120 (140 W" in analysis["failure"]["text"]


@pytest.mark.windows
def test_the_output_is_redacted_and_holds_nothing_that_a_terminal_obeys(analyze):
    analysis = analyze(f"{AIMDO_LINE} C:\\Users\\Zoë Smith\\x /home/alice/y \x1b]0;title\x07\n{LOST_LINE}")
    assert "USER" in analysis["text"]
    assert not re.search(r"Smith|alice|\\u001b|\\u0007", json.dumps(analysis))


def test_the_json_keeps_its_released_fields(analyze):
    analysis = analyze(LOG, CSV)
    assert {"version", "files", "timeline", "failure", "int8_launched", "aimdo_order", "next_steps"} <= analysis.keys()
    assert [file["kind"] for file in analysis["files"]] == ["csv", "log"]
    assert {"name", "kind", "samples", "events", "peaks"} <= analysis["files"][0].keys()
    assert analysis["timeline"][0].keys() == {"time", "source", "type", "text"}


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of memory")
def test_memory_does_not_grow_with_a_logs_lines_renders_or_failures(save):
    def peak_mb(repeats):
        render = "ok\ngot prompt\nRequested to load X\nCUDA error: misaligned address\nStarting server\n"
        script = "from keel_attention import cli; cli.main(); print(open('/proc/self/status').read())"
        command = [sys.executable, "-c", script, "analyze", *save(render * repeats)]
        output = subprocess.run(command, cwd=ROOT, capture_output=True, check=True, encoding="utf-8").stdout
        return int(re.search(r"VmHWM:\s*(\d+)", output)[1]) / 1024

    assert peak_mb(20_000) - peak_mb(1_000) < 3


def test_no_file_and_no_record(untested):
    assert "no record" in untested.json("analyze")["error"]
    assert "gone.csv" in untested.json("analyze", "gone.csv")["error"]
