"""Reads the boxed table that plain `nvidia-smi` prints."""

import re

from .model import Card, Event, Reader
from .signs import bus_address, complains
from .timestamps import ASCTIME, asctime_seconds

_CARD_ROW = re.compile(r"\| *(\d{1,3}) +(\S.*?)(?: +(?:On|Off|WDDM|TCC|MCDM))? *\| *(\w{4,8}:\w\w:\w\w\.\w)")
_SENSOR_ROW = re.compile(r"\| *(?P<fan>\S+) +(?P<heat>\S+) +(?P<rest>[^|]*)\|(?P<memory>[^|]*)\|")


class SmiSnapshot(Reader):
    KIND = "nvidia-smi"

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._time: float | None = None
        self._inside = False
        self._card: Card | None = None  # The one whose sensors are on the next line.

    def take(self, line: str, line_number: int) -> bool:
        if line[0] not in "|+":
            self._inside = False
            if stamp := len(line) < 40 and ASCTIME.fullmatch(line[4:].rstrip()):
                self._time = asctime_seconds(stamp) if stamp["year"] else None
            return bool(stamp)
        if row := _CARD_ROW.match(line[:200]):
            self._inside, self._card = True, self._find_card(int(row[1]), row[2], row[3])
        elif self._card and (row := _SENSOR_ROW.match(line[:200])):
            self._take_sensors(self._card, row)
            self._card = None
        self._inside |= "NVIDIA-SMI" in line or "Processes:" in line or line.startswith("+---")
        if self._inside and complains(line):
            self.source.add(Event("doubt", line, self._time))
        return self._inside

    def _find_card(self, index: int, name: str, bus: str) -> Card:
        card = self.source.card("smi_index", index)
        card.facts["bus"] = bus_address(bus)
        if not name.endswith(("...", "ERR!")):  # The box cuts a long name short.
            card.facts["name"] = name
        for each in self.source.cards:
            each.facts["one_of_several"] = len(self.source.cards) > 1
        return card

    def _take_sensors(self, card: Card, row: re.Match[str]) -> None:
        # A fan or a power sensor can show ERR! on a working card. The die's temperature does not.
        if row["heat"] == "ERR!" or "GPU is lost" in row.string:
            self.source.add(Event("lost", "nvidia-smi shows ERR! for its sensors", self._time, 1, card, late=True))
            return
        found = {
            "temperature_c": re.fullmatch(r"(\d{1,3})C", row["heat"]),
            "power_w": re.search(r"(\d{1,4})W +/", row["rest"]),
            "memory_mib": re.search(r"(\d{1,7})MiB +/", row["memory"]),
        }
        if limit := re.search(r"/ +(\d{1,4})W", row["rest"]):
            card.facts["power_limit_w"] = int(limit[1])
        if not found["temperature_c"]:
            self.source.add(Event("doubt", row.string, self._time))
            return
        self.source.add_reading(card, self._time, {key: float(value[1]) for key, value in found.items() if value})
