"""What the operating system and other tools write. The texts are made up, in their formats."""

import pytest

COMFY = "[2026-05-23 18:00:01.000] got prompt\n[2026-05-23 18:00:30.000] 5/20 [00:20<01:00, 4.00s/it]\n"


def xid(number, text="", stamp="[ 4000.000000]", bus="01"):
    return f"{stamp} NVRM: Xid (PCI:0000:{bus}:00): {number}, {text}\n"


def recovery(action):
    return xid(154, f"GPU recovery action changed from 0x0 (None) to 0x1 ({action})")


LOADING = "[    5.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module  590.10\n[    6.000000] usb 1-1: new device\n"


@pytest.mark.parametrize(
    ("text", "answer", "said"),
    [
        (LOADING, "none", "no lost GPU"),
        (LOADING + xid(79, "GPU has fallen off the bus."), "lost", "Xid 79"),
        (xid(119, "Timeout") + recovery("GPU Reset Required"), "lost", "Xid 119"),
        (xid(119, "Timeout"), "driver_timeout", "Xid 119"),
        (xid(31, "MMU Fault"), "fatal_error", "Xid 31"),
        ("Jun 11 22:05:31 box kernel: NVRM: Assertion failed: [NV_ERR_GPU_IS_LOST] (0x0F)\n", "lost", "22:05:31"),
        (xid(9999), "unknown", "Xid 9999"),
        (xid(79) + LOADING + xid(13, stamp="[ 4001.000000]"), "fatal_error", "latest of 2"),
        (xid(13, stamp="[ 100.000000]") + xid(79), "lost", "latest of 2"),
        (xid(79, stamp="[Sat May 23 18:00:40 2026]"), "lost", "2026-05-23 18:00:41"),
        (xid(79, stamp="May 23 18:00:40 box kernel:"), "lost", "May 23 18:00:40"),
    ],
)
def test_kernel_logs(analyze, text, answer, said):
    failure = analyze(text)["failure"]
    assert failure["answer"] == answer and said in failure["text"]


def test_the_card_that_an_xid_names_is_found_in_a_table_by_its_bus(analyze):
    rows = [
        f"2026/05/23 18:00:39.00{card}, 00000000:0{card + 1}:00.0, {watts}.00 W"
        for card, watts in enumerate((170, 575))
    ]
    table = "\n".join(["timestamp, pci.bus_id, power.limit [W]", *rows, ""])
    assert "-pl 477 -i 1`" in analyze(table, xid(79, stamp="[Sat May 23 18:00:40 2026]", bus="02"))["text"]


TDR = ("nvlddmkm", 153, "18:00:40", "Resetting TDR occurred on GPUID:100")
BUG_CHECK = ("Microsoft-Windows-WER-SystemErrorReporting", 1001, "18:09:00", "The bugcheck was: 0x00000116 (0x1, 0x2)")
POWER_CUT = ("Microsoft-Windows-Kernel-Power", 41, "18:09:00", "The system has rebooted without cleanly shutting down")
UNRELATED = ("Service Control Manager", 7040, "18:00:10", "The start type of a service was changed")
XML = (
    "<Event xmlns='http://schemas.microsoft.com/win/2004/08/events/event'>{line}<System><Provider Name='{0}'/>"
    "<EventID>{1}</EventID><TimeCreated SystemTime='2026-05-23T{2}'/></System>{line}"
    "<EventData><Data>{3}</Data></EventData></Event>"
)
EXPORTS = {
    "copied": (
        "",
        "Log Name: System\nSource:  {0}\nDate:  5/23/2026 {2}\nEvent ID:  {1}\nDescription:\n{3}\nEvent Xml:\n"
        + XML
        + "\n",
    ),
    "wevtutil": (
        "",
        "Event[0]:\n  Log Name: System\n  Source: {0}\n  Date: 2026-05-23T{2}\n  Event ID: {1}\n  Description:\n{3}\n",
    ),
    "powershell": ("", "TimeCreated  : 23.05.2026 {2}\nProviderName : {0}\nId           : {1}\nMessage      : {3}\n\n"),
    "csv": (
        "Level,Date and Time,Source,Event ID,Task Category\n",
        'Error,5/23/2026 {2},{0},{1},None,"Details:\n\n{3}"\n',
    ),
    "tabs": ("Level\tDate and Time\tSource\tEvent ID\tTask Category\n", "Error\t5/23/2026 {2}\t{0}\t{1}\tNone\t{3}\n"),
    "german": (
        "",
        "Protokollname: System\nQuelle:  {0}\nDatum:  23.05.2026 {2}\nEreignis-ID:  {1}\nBeschreibung:\n{3}\n",
    ),
    "french": (
        "",
        "Nom du journal\xa0:System\nSource\xa0:  {0}\nDate\xa0:  23/05/2026 {2}\nID de l'événement\xa0:{1}\n{3}\n",
    ),
    "chinese": ("", "日志名称:  System\n来源:  {0}\n日期:  2026/5/23 {2}\n事件 ID:  {1}\n描述:\n{3}\n"),
    "russian-csv": ("Уровень;Дата и время;Источник;Код события\n", "Ошибка;23.05.2026 {2};{0};{1};Нет;{3}\n"),
    "xml": ("<?xml version='1.0'?>\n<Events>", XML),
    "xml-on-one-line": ("<Events>", XML.replace("{line}", "")),
}


@pytest.mark.windows
@pytest.mark.parametrize("export", EXPORTS)
def test_windows_events_however_they_are_exported(analyze, export):
    start, form = EXPORTS[export]
    for events, answer, said in [
        ([BUG_CHECK, TDR, UNRELATED], "reboot", "The driver timed out at 2026-05-23 18:00:40"),
        ([TDR], "driver_timeout", "nvlddmkm event 153"),
        ([POWER_CUT], "reboot", "Nothing shows whether the card failed first"),
        ([UNRELATED], "unknown", "Nothing in them shows a card that works"),
    ]:
        failure = analyze(start + "".join(form.format(*event, line="\n") for event in events))["failure"]
        assert failure["answer"] == answer and said in failure["text"] and "latest of" not in failure["text"]


@pytest.mark.parametrize(
    ("time", "said"),
    [
        *((f"8:13:55{half}", "at 2026-09-14 20:13:55") for half in (" p.m.", " p. m.", "pm", "\u202fPM")),
        ("12:13:55 a.m.", "at 2026-09-14 00:13:55"),
        ("8:13:55 μμ", "at an unknown time"),
        ("오후 8:13:55", "at an unknown time"),
    ],
)
def test_an_afternoon_is_never_taken_for_a_morning(analyze, time, said):
    event = f"TimeCreated : 2026-09-14 {time}\nProviderName : Display\nId : 4101\nMessage : nvlddmkm hung"
    failure = analyze(event)["failure"]
    assert failure["answer"] == "driver_timeout" and said in failure["text"]


def test_a_crash_that_windows_logs_at_the_next_start_is_laid_on_the_render_that_stops(analyze):
    analysis = analyze(COMFY, EXPORTS["wevtutil"][1].format(*POWER_CUT))
    assert analysis["failure"]["answer"] == "reboot" and "sampling had begun" in analysis["int8_launched"]["text"]


@pytest.mark.parametrize(
    ("text", "answer", "said"),
    [
        (
            "Debug session time: Sat May 23 18:00:40.123 2026 (UTC + 2:00)\nVIDEO_TDR_FAILURE (116)\n"
            "BUGCHECK_CODE:  116\nIMAGE_NAME:  nvlddmkm.sys\n",
            "reboot",
            "logged at 2026-05-23 18:00:40",
        ),
        ("Crash Time        : 5/23/2026 6:00:40 PM\nBug Check Code    : 0x00000133\n", "reboot", "DPC_WATCHDOG"),
        ("Problem Event Name:\tLiveKernelEvent\nCode:\t141\n", "driver_timeout", "VIDEO_ENGINE_TIMEOUT_DETECTED"),
        ("Problem Event Name:\tLiveKernelEvent\nCode:\t1a1\n", "unknown", "0x1a1"),
    ],
    ids=["windbg", "bluescreenview", "reliability-monitor", "other-live-dump"],
)
def test_crash_dump_summaries(analyze, text, answer, said):
    failure = analyze(text)["failure"]
    assert failure["answer"] == answer and said in failure["text"]


@pytest.mark.parametrize(
    ("sensors", "answer", "said"),
    [
        ("ERR!  ERR! ERR!     N/A  /  N/A ", "lost", "GPU 1 (NVIDIA GeForce RTX 5080) was lost"),
        ("ERR!   61C   P0     300W /  360W", "unknown", "ERR!"),
        (" 45%   61C   P0     300W /  360W", "none", "no lost GPU"),
    ],
)
def test_nvidia_smis_boxed_table(analyze, sensors, answer, said):
    failure = analyze(f"""Sat May 23 18:02:00 2026
+--------------------------------------------------------------------+
| NVIDIA-SMI 590.10     Driver Version: 590.10     CUDA Version: 13.1 |
|   0  NVIDIA GeForce RTX 3060   WDDM |   00000000:01:00.0  On |  N/A |
| 30%   40C    P8       12W /  170W   |    500MiB /  12288MiB  |   1% |
|   1  NVIDIA GeForce RTX 5080   WDDM |   00000000:02:00.0 Off |  N/A |
|{sensors}    |  15000MiB /  16303MiB  |  N/A |
+--------------------------------------------------------------------+
""")["failure"]
    assert failure["answer"] == answer and said in failure["text"]


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize(
    ("watts", "answer", "last"),
    [((250, 301, 0, 0), "probably_lost", 1), ((9, 0, 0, 9), "unknown", 3), ((250, 301), "none", 1)],
)
def test_a_gpu_z_log_that_ends_in_zeros(analyze, watts, answer, last, mark):
    rows = [
        f"2026-05-23 18:00:0{second} , {9 * value}.0 , {value // 4}.0 , 14982 , {value}.0 ,".replace(".", mark)
        for second, value in enumerate(watts)
    ]
    header = "    Date    , GPU Clock [MHz] , GPU Temperature [°C] , Memory Used [MB] , Board Power Draw [W] ,"
    analysis = analyze("\r\n".join([header, *rows, ""]), encoding="cp1252")
    assert analysis["failure"]["answer"] == answer and f"answered at 2026-05-23 18:00:0{last}" in analysis["text"]
    assert analysis["files"][0]["peaks"]["power_w"] == max(watts)
