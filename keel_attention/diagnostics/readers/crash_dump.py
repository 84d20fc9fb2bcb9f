"""Reads summaries of Windows crash dumps: WinDbg's `!analyze -v`, BlueScreenView's, WhoCrashed's, and the details of a
LiveKernelEvent in Reliability Monitor."""

import re

from .model import Event, Reader, Source

# From Microsoft's bug check reference. Windows goes on running after the first two.
_LIVE_DUMPS = {0x117: "VIDEO_TDR_TIMEOUT_DETECTED", 0x141: "VIDEO_ENGINE_TIMEOUT_DETECTED"}
_BUG_CHECKS = {
    0x10E: "VIDEO_MEMORY_MANAGEMENT_INTERNAL",
    0x113: "VIDEO_DXGKRNL_FATAL_ERROR",
    0x116: "VIDEO_TDR_FAILURE: the display driver timed out and could not be reset",
    0x119: "VIDEO_SCHEDULER_INTERNAL_ERROR",
    0x124: "WHEA_UNCORRECTABLE_ERROR",
    0x133: "DPC_WATCHDOG_VIOLATION",
}
_CODE = re.compile(
    r"(?:BUGCHECK_CODE|Bug ?[cC]heck [cC]ode|BCCode)\s*:\s*(?:0x)?(?P<a>[0-9a-fA-F]{1,8})\b"
    r"|BugCheck (?P<b>[0-9a-fA-F]{1,8}), \{|[A-Z]+(?:_[A-Z]+)+ \((?P<c>[0-9a-f]{1,8})\)$"
)
_LIVE_CODE = re.compile(r"(?:Code|P1):\s*([0-9a-f]{1,8})$")
_TIME = re.compile(r"Debug session time:|Crash Time\s*:|On \w{3} \d.*your computer crashed")
_DETAIL = re.compile(r"(?:IMAGE_NAME|MODULE_NAME|SYMBOL_NAME|FAILURE_BUCKET_ID|Caused By \w+|Bug Check String)\s*:")


def bug_check(code: int, live: bool = False) -> Event:
    if code in _LIVE_DUMPS:
        return Event("timeout", f"live dump 0x{code:x} ({_LIVE_DUMPS[code]})")
    if live:
        return Event("doubt", f"live dump 0x{code:x}, which Keel does not know")
    return Event("reboot", f"bug check 0x{code:x}" + (f" ({_BUG_CHECKS[code]})" if code in _BUG_CHECKS else ""))


class CrashDump(Reader):
    KIND = "dump"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._time: tuple[float | None, float] = None, 0
        self._live = False
        self._events: dict[tuple[str, float | None], Event] = {}

    def take(self, line: str, line_number: int) -> bool:
        text = line.rstrip()
        if _TIME.match(text):
            self._time = self.source.time_in(text)
        elif "LiveKernelEvent" in text:
            self._live = True
        elif found := _CODE.match(text) or (self._live and _LIVE_CODE.match(text)):
            event = bug_check(int(found[found.lastindex or 0], 16), self._live)
            event.time, event.slack = self._time
            if len(self._events) < 1000:
                self._events[event.text, event.time] = event
        else:
            return bool(self._events and _DETAIL.match(text))
        return True

    def finish(self) -> list[Source]:
        for event in sorted(self._events.values(), key=lambda event: event.time or 0):
            self.source.add(event)
        return super().finish()
