"""`analyze` answers about one failure: the right run, the right render and the right card."""

import json

import pytest

ERROR_700 = "!!! Exception during processing !!! CUDA error: an illegal memory access was encountered"
ERROR_999 = "!!! Exception during processing !!! CUDA error: unknown error"
START, PROMPT, END = "Starting server", "got prompt", "Prompt executed in 9.50 seconds"
HEADER = "timestamp, index, power.draw [W], power.limit [W]"
LOST = "Unable to determine the device handle for GPU1: 0000:02:00.0: GPU is lost."
BEGUN, NOT_BEGUN = "sampling had begun", "no sampling"


def bar(done):
    return f"{5 * done:3}%|##   | {done}/20 [00:51<02:33, 10.21s/it]"


def log(*lines):
    """A line that is a pair has a time of day."""
    return (
        "\n".join(line if isinstance(line, str) else f"[2026-08-16 {line[0]}.000] {line[1]}" for line in lines) + "\n"
    )


def table(*rows, header=HEADER):
    """A row that begins with a digit begins with its seconds."""
    return "\n".join([header, *(f"2026/08/16 21:04:{row}" if row[0].isdigit() else row for row in rows)]) + "\n"


def record(name, start, *entries):
    """A render that began `start` seconds after 21:00, with an entry each second."""
    begin = {"type": "begin", "version": 1, "id": name, "devices": [{"index": 0, "state": "ok"}]}
    timed = [entry | {"time": 1786914000 + start + second} for second, entry in enumerate((begin, *entries))]
    return "".join(json.dumps(entry) + "\n" for entry in timed)


ALIVE, GONE = ({"type": "sample", "device": 0, "state": state} for state in ("ok", "lost"))
INT8 = {"type": "int8", "device": 0, "text": "Keel's portable_128"}
FINISHED = {"type": "end", "text": ""}


@pytest.mark.parametrize(
    ("text", "answer", "time"),
    [
        (log(("09:00:00", ERROR_700), ("21:04:09", ERROR_999)), "probably_lost", "21:04:09"),
        (log(("09:00:00", ERROR_999), ("09:01:00", START), ("09:02:00", ERROR_700)), "fatal_error", "09:02:00"),
        (log(("09:00:00", ERROR_999), END, ("09:20:00", PROMPT), ("09:20:01", ERROR_999)), "probably_lost", "09:00:00"),
        (log(("09:00:00", ERROR_999), END, PROMPT, bar(3), ("09:03:00", ERROR_999)), "probably_lost", "09:03:00"),
    ],
    ids=["hours-apart", "restart", "queued-again", "restart-not-shown"],
)
def test_the_latest_failure_is_taken_and_dated_by_its_first_sign(analyze, text, answer, time):
    failure = analyze(text)["failure"]
    assert failure["answer"] == answer and time in failure["text"].partition("This is the latest")[0]


@pytest.mark.parametrize(
    ("lines", "hint"),
    [
        ([PROMPT, bar(20), END, PROMPT, "Requested to load T5", ERROR_999], NOT_BEGUN),
        ([PROMPT, PROMPT, bar(20), END, "Requested to load T5", ERROR_999], NOT_BEGUN),
        ([PROMPT, bar(4), PROMPT, ERROR_999], BEGUN),
        ([PROMPT, ERROR_700, END, START, PROMPT, bar(4), ERROR_999], BEGUN),
        ([PROMPT, bar(4), ERROR_999, END, PROMPT, ERROR_999, END], BEGUN),
        ([PROMPT, "models/dit/swap.safetensors", "loras/italy.pt", ERROR_999], NOT_BEGUN),
        ([PROMPT, "Loading checkpoint shards: " + bar(20), ERROR_999], NOT_BEGUN),
    ],
    ids=["second-render", "queued-early", "queued-meanwhile", "restart", "queued-again", "paths", "loader"],
)
def test_only_the_failed_renders_sampler_counts(analyze, lines, hint):
    assert hint in analyze(log(*lines))["int8_launched"]["text"]


@pytest.mark.parametrize("logged", [True, False])
def test_the_error_at_the_top_of_an_error_report_came_last(analyze, logged):
    lines = [PROMPT, bar(5), *[ERROR_999] * logged, END]
    stamped = "\n".join(f"2026-09-14T20:13:5{second}.000000 - {line}" for second, line in enumerate(lines))
    analysis = analyze(
        "# ComfyUI Error Report\n## Error Details\n- **Exception Message:** CUDA error: unknown error\n"
        f"## Logs\n```\n{stamped}\n```\n## Attached Workflow\na sign that reads: GPU is lost\n"
    )
    assert analysis["failure"]["answer"] == "probably_lost" and BEGUN in analysis["int8_launched"]["text"]
    assert ("20:13:52" in analysis["failure"]["text"]) == logged and "latest of" not in analysis["text"]


def test_the_record_that_holds_the_loss_answers(analyze):
    good, bad = record("a", 0, ALIVE, INT8, FINISHED), record("b", 20, ALIVE, GONE)
    again = record("c", 40, GONE, INT8).replace('"ok"', '"lost"')
    for texts in ([good, bad], [bad, good], [good + bad], [good, bad, again]):
        analysis = analyze(*texts)
        assert (analysis["failure"]["answer"], analysis["int8_launched"]["answer"]) == ("lost", "no")
        assert "21:00:22" in analysis["failure"]["text"]
    assert analyze(again)["int8_launched"]["answer"] == "unknown"


def test_a_record_answers_only_for_a_failure_in_its_own_render(analyze):
    error = log(("21:01:00", ERROR_999))
    assert analyze(record("a", 0, ALIVE, INT8, FINISHED), error)["int8_launched"]["answer"] == "unknown"
    assert analyze(record("a", 0, ALIVE, ALIVE, FINISHED), error)["int8_launched"]["answer"] == "unknown"
    assert analyze(record("a", 57, ALIVE, INT8), error)["int8_launched"]["answer"] == "yes"


@pytest.mark.parametrize(
    ("node", "seen", "answer"),
    [("KSampler #3", False, "unknown"), ("KSampler #3", True, "no"), ("VAEDecode #8", False, "unknown")],
)
def test_a_node_whose_attention_keel_never_saw_does_not_clear_int8(analyze, node, seen, answer):
    entries = [{"type": "node", "text": node}, *[{"type": "attention", "text": "pytorch"}] * seen, GONE]
    assert analyze(record("a", 0, ALIVE, *entries))["int8_launched"]["answer"] == answer


def test_the_card_that_nvidia_smi_names_is_the_one_blamed(analyze):
    analysis = analyze(table("01.120, 0, 170.00 W, 170.00 W", "01.125, 1, 570.00 W, 575.00 W", LOST))
    assert "`nvidia-smi -pl 477 -i 1`" in analysis["text"] and "(570 W)" in analysis["failure"]["text"]


@pytest.mark.parametrize("header", ["timestamp, name, power.draw [W]", ""])
@pytest.mark.parametrize("lost", [LOST, LOST.replace("GPU1", "GPU0")])
def test_rows_that_do_not_say_whose_they_are_are_no_sign_of_life(analyze, header, lost):
    rows = [f"0{second}.12{card}, NVIDIA GeForce RTX 5090, 100.00 W" for second in range(3) for card in (0, 5)]
    analysis = analyze(table(*rows, lost, header=header))
    assert analysis["failure"]["answer"] == "lost" and "last answered" not in analysis["text"]
    assert "add `index`" in analysis["text"]


def test_the_later_of_two_losses_in_a_table_is_taken(analyze):
    rows = ["01.120, 0, 100 W, 180 W", "02.120, 0, [GPU is lost], [GPU is lost]"]
    text = table(*rows).replace("21:04", "09:04") + table(*rows)
    assert "last answered at 2026-08-16 21:04:01" in analyze(text)["failure"]["text"]


@pytest.mark.parametrize("units", [True, False])
def test_no_cut_of_the_last_row_changes_the_advice_or_adds_a_card(analyze, units):
    header = "timestamp, index, name, power.draw [W], power.default_limit [W], power.limit [W]"
    row = "0, NVIDIA GeForce RTX 5060 Ti, 100.00 W, 180.00 W, 180.00 W".replace(" W", " W" * units)
    whole = table(f"01.120, {row}", f"02.120, {row}", header=header)
    for cut in range(1, len(row) + 25):
        for ending in ("", "\n"):
            assert (
                "from 180 W, as administrator: `nvidia-smi -pl 149`"
                in analyze(whole[:-cut] + ending, ERROR_999)["text"]
            )


def test_unquoted_decimal_commas_and_a_missing_header_lose_no_column(analyze):
    commas = table("01,120, 0, 140,44 W, 180,00 W", LOST.replace("GPU1", "GPU0"))
    row = "01.120, 0, NVIDIA GeForce RTX 5060 Ti, 140.44, 180.00, 180.00, 150.00, 79, 2775, 15630"
    for text, advice in ((commas, "-pl 149`"), (table(row, LOST.replace("GPU1", "GPU0"), header=""), "-pl 150`")):
        analysis = analyze(text)
        assert analysis["files"][0]["peaks"]["power_w"] == 140.44 and advice in analysis["text"]


@pytest.mark.parametrize(("silent_rows", "answer"), [(1, "unknown"), (19, "unknown"), (20, "lost")])
def test_a_card_that_answers_again_soon_was_not_lost(analyze, silent_rows, answer):
    silence = [f"02.{row:03}, 0, [Unknown Error], [Unknown Error]" for row in range(silent_rows)]
    assert analyze(table("01.120, 0, 100 W, 180 W", *silence, "03.120, 0, 100 W, 180 W"))["failure"]["answer"] == answer


@pytest.mark.parametrize("uuid", ["GPU-1 && echo hi", "GPU-01234567-0123-0123-0123-0123456789ab"])
def test_a_command_names_its_card_by_number(analyze, uuid):
    rows = ["01.120, 0, GPU-0, 100 W, 180 W", f"01.125, 1, {uuid}, 100 W, 180 W"]
    text = analyze(table(*rows, LOST, header="timestamp, index, uuid, power.draw, power.limit"))["text"]
    assert "-pl 149 -i 1`" in text and uuid not in text


def test_a_laptop_is_advised_a_clock_limit(analyze):
    header = "timestamp, name, power.limit [W], clocks.gr [MHz]"
    text = analyze(
        table("01.120, NVIDIA GeForce RTX 5080 Laptop GPU, 150 W, 2400 MHz", "No devices were found", header=header)
    )["text"]
    assert "`nvidia-smi -lgc 0,1990`" in text and "-pl" not in text


def test_a_render_that_never_ended_is_not_cleared_by_a_later_good_one(analyze):
    failure = analyze(log(PROMPT, ("09:00:00", bar(4)), START, PROMPT, bar(20), END))["failure"]
    assert failure["answer"] == "unknown" and "09:00:00" in failure["text"]


@pytest.mark.parametrize(("last_second", "advice"), [(9, "-pl WATTS as"), (1, "-pl 477 -i 1`")])
def test_an_error_that_names_no_card_is_laid_only_on_one_whose_rows_stop(analyze, last_second, advice):
    rows = [f"0{second}.120, 0, 9 W, 170 W" for second in range(10)]
    rows += [f"0{second}.125, 1, 500 W, 575 W" for second in range(last_second + 1)]
    error = log("Device: cuda:0 NVIDIA GeForce RTX 5090 : native", ("21:04:09", ERROR_999))
    assert advice in analyze(table(*sorted(rows)), error)["text"]
