"""The samples are made up, in the formats that ComfyUI and nvidia-smi write."""

import re
from pathlib import Path

import pytest
from fake_gpu import card

SAMPLES = Path(__file__).parent / "samples"
LOG = (SAMPLES / "comfyui.txt").read_text(encoding="utf-8")
CSV = (SAMPLES / "nvidia-smi.csv").read_text(encoding="utf-8")
LOST_LINE = CSV.splitlines()[-1]
UNTIMED_LOG = re.sub(r"(?m)^\[.*?\] ", "", LOG)
AIMDO_LINE = "aimdo: src/model-vbar.c:403:ERROR:VRAM Allocation failed"


@pytest.fixture
def save(untested):
    untested.fit()

    def write(*texts, encoding="utf-8"):
        paths = [untested.folder / f"fichier é {index}.txt" for index in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return paths

    return write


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
        ([LOG], ("none", "no_loss")),
        ([LOG, CSV.replace(LOST_LINE, "")], ("none", "no_loss")),
        ([f"{AIMDO_LINE}\n{LOST_LINE}"], ("lost", "unknown")),
        ([f"RuntimeError: CUDA error: unknown error\n{AIMDO_LINE}"], ("probably_lost", "after")),
        (["RuntimeError: CUDA error: misaligned address"], ("fatal_error", "absent")),
    ],
)
def test_the_order_is_given_only_when_the_files_show_it(untested, save, texts, expected):
    analysis = untested.json("analyze", *save(*texts))
    assert answers(analysis) == expected
    assert analysis["int8_launched"]["answer"] == "unknown"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(untested, save, encoding):
    texts = [text.replace("\n", "\r\n") for text in ("D:\\Zoë\n" + LOG, CSV)]
    assert answers(untested.json("analyze", *save(*texts, encoding=encoding))) == ("lost", "after")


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
    ],
    ids=["nounits", "noheader", "pasted", "semicolons", "us-dates", "repeated-header", "lost-cells", "unknown-cells"],
)
def test_tables_as_users_make_them(untested, save, table):
    analysis = untested.json("analyze", *save(LOG, table))
    assert answers(analysis) == ("lost", "after")
    assert analysis["files"][0]["peaks"]["power_w"] == 140.44


@pytest.mark.parametrize(
    "log",
    [
        re.sub(r"\.(\d{3})\] ", r",\1] \033[1m\033[31m[ERROR]\033[0m ", LOG),
        re.sub(r"\[(\S+) (\S+)\] ", r"\1T\g<2>000 - ", LOG).replace("\n2026", "2026"),
    ],
    ids=["file-handler", "error-report"],
)
def test_logs_as_comfyui_writes_them(untested, save, log):
    assert answers(untested.json("analyze", *save(log, CSV))) == ("lost", "after")


def test_another_cards_samples_are_no_sign_of_life(untested, save):
    rows = [f"2026/08/16 21:04:0{second}.120, {index}, 100 W" for second in range(10) for index in (0, 1)]
    rows = [row.replace("1, 100 W", "1, [GPU is lost]") if number > 10 else row for number, row in enumerate(rows)]
    table = "\n".join(["timestamp, index, power.draw [W]", *rows])
    assert answers(untested.json("analyze", *save(LOG, table))) == ("lost", "after")


@pytest.mark.parametrize(
    ("limits", "advice"),
    [
        ("180.00 W, 150.00 W", "-pl 150`"),
        ("575.00 W, 400.00 W", "-pl 477`"),
        ("300.00 W, 280.00 W", "-pl 280`"),
        ("[N/A], [N/A]", "-pl WATTS"),
    ],
)
def test_the_power_limit_is_83_percent_within_the_range(untested, save, limits, advice):
    assert advice in untested.cli("analyze", *save(CSV.replace("180.00 W, 150.00 W", limits))).stdout


def test_this_machine_supplies_the_range_only_of_the_same_card(untested, save):
    paths = save(LOG + LOST_LINE)
    untested.fit(card())
    assert "-pl 150`" in untested.cli("analyze", *paths).stdout
    untested.fit(card("NVIDIA GeForce RTX 4090", 89))
    assert "-pl WATTS" in untested.cli("analyze", *paths).stdout


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (CSV.splitlines()[0], "no rows"),
        (bytes(range(128, 256)) * 9, "not text"),
        (CSV.replace("2026/08/16", "01/02/2026"), "line 2: '01/02/2026' could be day or month first"),
        (CSV.replace("2026/08/16 21:", ""), "line 2: '04:02.120' is not a date and time"),
        ('{"type": "begin", "time": 1, "version": 2}', "another version"),
        ("9999-12-31T23:59:59-12:00 got prompt", "cannot read"),
    ],
    ids=["empty", "header-only", "binary", "ambiguous-date", "spreadsheet-time", "newer", "last-date"],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(untested, save, content, cause):
    result = untested.cli("analyze", *save(content))
    assert result.returncode == 2 and cause in result.stderr and "0.txt" in result.stderr


@pytest.mark.parametrize("number", ["9" * 400, "-" + "9" * 4400, "1e999", "NaN"], ids=lambda text: text[:5])
def test_a_number_that_no_double_holds_costs_only_itself(untested, save, number):
    sample = '{"type": "sample", "state": "%s", "time": %s, "power_w": %s, "temperature_c": %s}'
    rows = [("ok", 1, 140, 60), ("ok", 2, number, 79), ("ok", number, 150, 90), ("lost", 3, "null", "null")]
    record = "\n".join(sample % row for row in rows) + '\n{"torn": ' + "[" * 100_000
    table = CSV.replace("name", "index").replace("NVIDIA GeForce RTX 5060 Ti", number).replace("140.44", number)
    for text, peak in ((record, 140), (table, 121.05)):
        analysis = untested.json("analyze", *save(text))
        assert analysis["failure"]["answer"] == "lost"
        assert analysis["files"][0]["peaks"] == {"power_w": peak, "temperature_c": 79}


def test_a_file_of_another_kind_is_not_taken_for_a_clean_log(untested, save):
    assert "nothing in it was recognised" in untested.cli("analyze", *save('{"nodes": []}')).stdout


def test_no_file_and_no_record(untested):
    assert "no record" in untested.json("analyze")["error"]
    assert "gone.csv" in untested.json("analyze", "gone.csv")["error"]
