"""Reads what NVIDIA's Linux driver says in `dmesg`, `journalctl -k` or syslog."""

import re

from .model import MOST_CARDS, Card, Event, Reader
from .signs import bus_address
from .timestamps import ASCTIME, asctime_seconds, find_time

# From NVIDIA's catalogue of Xid errors. Any other is named as not understood.
_XIDS = {
    8: ("timeout", "the card stopped processing"),
    13: ("fatal", "an exception in a kernel"),
    31: ("fatal", "a memory page fault"),
    43: ("fatal", "a program's work was stopped after a fault"),
    45: ("log", "a program's work was removed"),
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
_KERNEL_LINE = re.compile(r"\[ *\d+\.\d{6}\] |\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] ")


class KernelLog(Reader):
    KIND = "kernel"

    def take(self, line: str, line_number: int) -> bool:
        before, nvrm, message = line.rstrip().partition("NVRM: ")
        if not nvrm:
            if ("Linux version" in line or line.startswith("-- ")) and _BOOT.search(line):
                self.source.new_run()
                return True
            return " kernel: " in line or bool(_KERNEL_LINE.match(line))
        if found := _UUID.search(message):
            self._card(message).facts["uuid"] = found[1]
        if event := self._event(message):
            try:
                event.time, event.slack = find_time(before)
                if stamp := _UPTIME.search(before):
                    event.uptime = float(stamp[1])
                elif stamp := ASCTIME.search(before):
                    event.uptime = asctime_seconds(stamp)
            except ValueError as error:
                self.source.note(f"the time on line {line_number} is left out: {error}")
            if event.time is None and stamp:
                event.text = f"{event.text}, stamped {stamp[0]}"
            self.source.add(event)
        return True

    def _event(self, message: str) -> Event | None:
        if message.startswith("loading NVIDIA"):
            self.source.new_run()
            return Event("start", "the driver loads")
        if "fallen off the bus" in message and "Xid" not in message:
            return Event("lost", "the card fell off the bus", card=self._card(message))
        if "RmInitAdapter failed" in message:
            return Event("lost", "the driver cannot start the card", card=self._card(message), late=True)
        if not (found := _XID.search(message)):
            return Event("doubt", message) if "Xid" in message else None
        xid = int(found[1])
        kind, meaning = _XIDS.get(xid, ("doubt", "which Keel does not know"))
        if xid == _RECOVERY_XID:
            action = message.rpartition("(")[2].rstrip(")")
            kind, meaning = "log" if action == "None" else "lost" if "Required" in action else "doubt", action[:40]
        return Event(kind, f"Xid {xid} ({meaning})", card=self._card(message))

    def _card(self, message: str) -> Card:
        cards, bus = self.source.cards, bus_address(message)
        card = next((card for card in cards if card.facts["bus"] == bus), None) or Card({"bus": bus} if bus else {})
        if bus and card not in cards and len(cards) < MOST_CARDS:
            cards.append(card)
        return card
