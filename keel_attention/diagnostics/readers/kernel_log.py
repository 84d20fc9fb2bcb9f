"""Reads what NVIDIA's Linux driver says in `dmesg`, `journalctl -k` or syslog."""

import re

from .model import Event, Reader
from .signs import bus_address, complains, read_sign
from .timestamps import ASCTIME, asctime_seconds

# From NVIDIA's catalogue of Xid errors. Any other is named as not understood.
_XIDS = {
    8: ("timeout", "the card stopped processing"),
    13: ("fatal", "an exception in a kernel"),
    31: ("fatal", "a memory page fault"),
    43: ("fatal", "a program's work was stopped after a fault"),
    48: ("fatal", "an uncorrectable ECC error"),
    62: ("timeout", "a microcontroller on the card halted"),
    79: ("lost", "the card fell off the bus"),
    109: ("timeout", "a context switch timed out"),
    119: ("timeout", "the card's firmware did not answer"),
    120: ("timeout", "an error in the card's firmware"),
}
_RECOVERY_XID = 154
_XID = re.compile(r"Xid \((?:PCI:)?[\w:.]+\): (\d{1,4})")
_UPTIME = re.compile(r"\[ *(\d{1,9}\.\d+)\]")
_UUID = re.compile(r"GPU at PCI:[\w:]+ (GPU-[0-9a-f-]{36})")
_BOOT = re.compile(r"-- (?:Boot \w+|Reboot) --|Linux version \d")
_DRIVER_ROUTINE = re.compile("Serial Number|GPU at PCI|Persistence mode")  # A sound driver says nothing else.
_PREFIX = re.compile(r".*?NVRM: |.*? kernel: |\[ *\d+\.\d{6}\] |\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] ")


def _event(message: str, from_driver: bool) -> Event | None:
    if from_driver and message.startswith("loading NVIDIA"):
        return Event("start", "the driver loads")
    if found := _XID.search(message):
        xid = int(found[1])
        kind, meaning = _XIDS.get(xid, ("doubt", "which Keel does not know"))
        if xid == _RECOVERY_XID:
            action = message.rpartition("(")[2].rstrip(")")
            kind, meaning = "lost" if "Required" in action else "doubt", action[:40]
        return Event(kind, f"Xid {xid} ({meaning})")
    if (sign := read_sign(message)) and sign.kind == "lost":
        return Event("lost", "the card fell off the bus")
    if "RmInitAdapter failed" in message:
        return Event("lost", "the driver cannot start the card", late=True)
    complaint = not _DRIVER_ROUTINE.search(message) if from_driver else complains(message)
    return Event("doubt", message) if complaint else None


class KernelLog(Reader):
    KIND = "kernel"

    def take(self, line: str, line_number: int) -> bool:
        if ("Linux version" in line or line.startswith("-- ")) and _BOOT.search(line):
            self.source.new_run()
            return True
        if not (prefix := _PREFIX.match(line)):
            return False
        before, message, from_driver = prefix[0], line[prefix.end() :].rstrip(), prefix[0].endswith("NVRM: ")
        card = self.source.card("bus", bus) if from_driver and (bus := bus_address(message)) else None
        if card and (found := _UUID.search(message)):
            card.facts["uuid"] = found[1]
        if event := _event(message, from_driver):
            if event.kind == "start":
                self.source.new_run()
            event.card, (event.time, event.slack) = card, self.source.time_in(before)
            if stamp := _UPTIME.search(before):
                event.uptime = float(stamp[1])
            elif stamp := ASCTIME.search(before):
                event.uptime = asctime_seconds(stamp)
            if event.time is None and stamp:
                event.text = f"{event.text}, stamped {stamp[0]}"
            self.source.add(event)
        return True
