"""The all-clear needs evidence of health to the end. Anything else is "cannot tell" at best, and is quoted."""

import json

import pytest

START = """Total VRAM 16311 MB, total RAM 65345 MB
Set vram state to: NORMAL_VRAM
Device: cuda:0 NVIDIA GeForce RTX 5060 Ti : cudaMallocAsync
WARNING: You need pytorch with cu130 or higher to use optimized CUDA operations.
Found comfy_kitchen backend cuda: {'available': True, 'disabled': False, 'unavailable_reason': None}
   0.1 seconds (IMPORT FAILED): custom_nodes/ComfyUI-MultiGPU
Starting server
To see the GUI go to: http://127.0.0.1:8188
"""
END = "Prompt executed in 69.80 seconds\n"
RENDER = "got prompt\nRequested to load MiniMaxH3\n100%|####| 20/20 [00:52<00:00, 2.60s/it]\n" + END
BOOT = """[    0.400000] pcieport 0000:00:01.0: AER: enabled with IRQ 122
[    2.000000] usb 1-1: device descriptor read/64, error -71
[    4.000000] nvidia: module verification failed: signature and/or required key missing - tainting kernel
[    5.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  590.10
"""
EVENT = "Log Name: System\nSource: {}\nDate: 5/23/2026 18:00:10\nEvent ID: {}\nDescription:\n{}\n"
WELL = "140.44 W, 79, [N/A]"


def failed(error):
    return f"got prompt\n!!! Exception during processing !!! {error}\n{END}"


def table(*rows):
    """A row is its seconds, its card and its readings."""
    lines = (f"2026/08/16 21:04:{second:02}.120, {card}, {readings}\n" for second, card, readings in rows)
    return "timestamp, index, power.draw [W], temperature.gpu, clocks.gr [MHz]\n" + "".join(lines)


def record(*entries):
    begin, alive = {"type": "begin", "devices": [{"index": 0}]}, {"type": "sample", "state": "ok", "power_w": 140}
    return "".join(json.dumps(entry | {"time": time}) + "\n" for time, entry in enumerate((begin, alive, *entries)))


TABLE = table((1, 0, WELL), (2, 0, WELL))
FINISHED = {"type": "end", "text": ""}
CLEAN = {
    "render": START + RENDER,
    "idle": START,
    "refused-prompt": START + "got prompt\ninvalid prompt: {}\n",
    "closed": RENDER + "FETCH ComfyRegistry Data: 5/90\n[2026-08-16 21:04:05.120] Unloaded 2 models\nStopped server\n",
    "mended-graph": failed("no such file: x.png") + RENDER,
    "smaller-clip": failed("CUDA out of memory. Tried to allocate 2 GiB") + RENDER,
    "unrelated-event": RENDER + EVENT.format("Service Control Manager", 7040, "The start type was changed"),
    "boot": BOOT,
    "table": TABLE,
    "pasted": f"```csv\nsep=,\n{TABLE}```\n",
    "record": record(FINISHED),
}
UNCLEAR = {
    "workflow": ('{"nodes": []}', '{"nodes": []}'),
    "binary": (bytes(range(128, 256)) * 9, "nothing in it was recognised"),
    "cut-log": (RENDER.removesuffix(END), "stops in the middle of a render"),
    "cut-record": (record(), "stops in the middle of a render"),
    "last-render-failed": (RENDER + failed("Fault failed: 2"), "Fault failed: 2"),
    "failed-then-restart": (failed("Fault failed: 2") + START + RENDER, "Fault failed: 2"),
    "error-report": (
        f"# ComfyUI Error Report\n## Error Details\n- **Exception Message:** 2\n## Logs\n{RENDER}",
        "** 2",
    ),
    "cublas": ("RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED\n" + RENDER, "CUBLAS_STATUS_EXECUTION"),
    "nvml": ("Failed to initialize NVML: Driver Not Loaded\n" + RENDER, "Driver Not Loaded"),
    "aimdo": ("aimdo: ERROR:VRAM Allocation failed\n" + RENDER, "VRAM Allocation failed"),
    "on-a-bar": (RENDER.replace("s/it]", "s/it]cuDNN error: execution failed"), "cuDNN error"),
    "quoted-error": (RENDER.replace("Requested", "CUDA error: unknown error\nRequested"), "CUDA error 999"),
    "strange-end": (RENDER + "Die Grafikkarte ist weg\n", "Die Grafikkarte ist weg"),
    "stamped-end": (RENDER + "[2026-08-16 21:04:05.120] the worker crashed\n", "the worker crashed"),
    "two-encodings": (RENDER.encode("utf-16") + b"CUDA error: unknown error\n", "its end was not understood"),
    "new-driver-line": (BOOT + "[  900.000000] NVRM: _issueRpcAndWait: status 0xf\n", "_issueRpcAndWait"),
    "pcie": (BOOT + "[  900.000000] pcieport 0000:00:01.0: PCIe Bus Error: severity=Corrected\n", "PCIe Bus Error"),
    "link": (BOOT + "[  900.000000] pcieport 0000:00:01.0: pciehp: Slot(0): Link Down\n", "Link Down"),
    "other-display-event": (RENDER + EVENT.format("Display", 4109, "blocked"), "Display event 4109"),
    "other-provider": (RENDER + EVENT.format("Dwm", 9, "The display driver hung"), "The display driver hung"),
    "event-without-id": (RENDER + "Protokollname: System\nQuelle: EventLog\n", "EventLog event"),
    "power-cut": (TABLE + "\0" * 300, "NUL bytes"),
    "torn-row": (TABLE + "2026/08/16 21:04:03.1", "line 4: 2026/08/16 21:04:03.1"),
    "sensor-stops": (table((1, 0, WELL), (2, 0, "[N/A], 79, [N/A]")), "21:04:02.120, 0, [N/A], 79"),
    "sensor-errs": (table((1, 0, "[Unknown Error], 79, [N/A]")), "[Unknown Error]"),
    "rows-pause": (table((1, 0, WELL), (2, 0, WELL), (50, 0, WELL)), "the rows stop for 48 s"),
    "card-drops-out": (table((1, 0, WELL), (1, 1, WELL), (9, 0, WELL)), "readings stop before the others'"),
    "only-memory": ("timestamp, memory.used [MiB]\n2026/08/16 21:04:02.120, 812 MiB\n", "Nothing in them shows"),
    "monitor-hangs": (record({"type": "sample", "state": "hung"}, FINISHED), "a sample has no readings"),
    "recorded-complaint": (record({"type": "log", "text": "NCCL error 1"}, FINISHED), "NCCL error 1"),
}


@pytest.mark.parametrize("case", CLEAN)
def test_a_clean_file_gets_the_all_clear(analyze, case):
    assert analyze(CLEAN[case])["failure"]["answer"] == "none"


@pytest.mark.parametrize("case", UNCLEAR)
def test_anything_else_is_quoted(analyze, case):
    text, quoted = UNCLEAR[case]
    failure = analyze(text)["failure"]
    assert failure["answer"] == "unknown" and quoted in failure["text"]


def test_a_clean_file_does_not_clear_another(analyze):
    assert analyze(TABLE, UNCLEAR["strange-end"][0])["failure"]["answer"] == "unknown"


def test_a_quoted_line_names_no_machine(analyze):
    text = analyze(BOOT + "Jun 11 22:05:31 alices-pc nvidia-persistenced[812]: Failed to query\n")["text"]
    assert "Failed to query" in text and "alices-pc" not in text


@pytest.mark.parametrize("width", [20, 33, 48, 52])
def test_an_error_is_found_wherever_the_console_wrapped_it(analyze, width):
    line = "!!! Exception during processing !!! CUDA error: unknown error"
    wrapped = "\n".join(line[start : start + width] for start in range(0, len(line), width))
    assert analyze(f"got prompt\n{wrapped}\n{END}")["failure"]["answer"] == "probably_lost"
