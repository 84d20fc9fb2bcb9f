"""The columns of a sensor table: `nvidia-smi --query-gpu`'s CSV, with or without its header, and GPU-Z's log."""

import csv
import re
from dataclasses import dataclass

# For each value, the names of the columns that give it, the best first: nvidia-smi's, then GPU-Z's.
MEASURES = {
    "power_w": ("power.draw.instant", "power.draw", "power.draw.average", "board.power.draw"),
    "temperature_c": ("temperature.gpu", "gpu.temperature"),
    "clock_mhz": ("clocks.current.graphics", "clocks.current.sm", "clocks.gr", "clocks.sm", "gpu.clock"),
    "memory_mib": ("memory.used",),
}
LIMITS = {
    "power_limit_w": ("power.limit", "enforced.power.limit"),
    "power_default_w": ("power.default_limit",),
    "power_min_w": ("power.min_limit",),
    "power_max_w": ("power.max_limit",),
}
IDENTITY = ("index", "uuid", "pci.bus_id", "name")
_SENSORS = {"utilization.gpu"}.union(*MEASURES.values(), *LIMITS.values())
_BY_WORDS = {tuple(re.split(r"[._]", name)): name for name in (*_SENSORS, *IDENTITY, "timestamp")} | {
    ("time",): "timestamp",
    ("date",): "timestamp",
}
_MAY_BE_HEADER = re.compile(r"ower|emperature|lock|emory|tilization|POWER|TEMP|CLOCK|MEMORY")
_HEADERLESS_ROW = re.compile(r"\d{4}/\d\d/\d\d [\d:.]+, ")
# The query that docs/lost-gpu.md gives, which is known by its shape.
_DOCUMENTED = (
    *("timestamp", "index", "name", "power.draw", "power.limit", "power.default_limit", "power.min_limit"),
    *("temperature.gpu", "clocks.gr", "memory.used"),
)
_DOCUMENTED_ROW = re.compile(r"[^,]+, \d\d?, [A-Z][^,]+(, (\d+\.\d\d( W)?|\[N/A\])){4}, \d+, \d+( MHz)?, \d+( MiB)?")
_BY_LOOK = {
    "power.draw": r".* W",
    "memory.used": r".* MiB",
    "clocks.gr": r".* MHz",
    "uuid": r"GPU-[0-9a-f-]+",
    "pci.bus_id": r"\w{8}:\w\w:\w\w\.\w",
    "name": r"(NVIDIA|GeForce|Quadro|Tesla) .*",
}
_NUMBER = re.compile(r"(\d{1,3}(?:[ ,.']\d{3}){1,2}(?= *(?:MiB|MHz))|\d{1,9}(?:[.,]\d+)?) *(?:W|MiB|MHz|C|%)?")
_LONGEST_LINE = 10_000


@dataclass(frozen=True)
class Columns:
    names: tuple[str, ...]  # Empty for a column that Keel does not use, or cannot name.
    delimiter: str
    has_header: bool

    @property
    def from_gpu_z(self) -> bool:
        return "gpu.clock" in self.names or "gpu.temperature" in self.names

    def cells(self, line: str) -> list[str] | None:
        """None unless the line has a cell for each column, and no more."""
        cells = _split(line, self.delimiter)
        if any(cells[len(self.names) :]) and self.delimiter == ",":  # Decimal commas have no space after them.
            cells = [cell.strip() for cell in re.split(r",(?: |$)", line)]
        fits = len(cells) >= len(self.names) and not any(cells[len(self.names) :])
        return cells[: len(self.names)] if fits else None


def _split(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_LONGEST_LINE]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def header_columns(line: str) -> Columns | None:
    if not _MAY_BE_HEADER.search(line) or "--query-gpu" in line:
        return None
    for delimiter in ",;\t|":
        cells = _split(line.rstrip(delimiter + " "), delimiter)
        names = [_BY_WORDS.get(tuple(re.findall(r"[a-z]+", re.split(r"[\[(]", cell.lower())[0])), "") for cell in cells]
        # A title such as "Power draw" names one column too, but not as nvidia-smi spells it.
        spelt_out = any("." in name and cell.startswith(name) for name, cell in zip(names, cells, strict=True))
        alone = len(cells) == 1 and not any(other in line for other in ",;\t|")
        if _SENSORS.intersection(names) and (sum(map(bool, names)) > 1 or (spelt_out and (alone or len(cells) > 1))):
            return Columns(tuple(names), delimiter, True)
    return None


def headerless_columns(line: str) -> Columns | None:
    """For a row that was saved with `noheader`. Only its shape and its units name the columns."""
    if not _HEADERLESS_ROW.match(line):
        return None
    if _DOCUMENTED_ROW.fullmatch(line):
        return Columns(_DOCUMENTED, ",", False)
    cells = _split(line, ",")[1:]
    looks = [next((name for name, look in _BY_LOOK.items() if re.fullmatch(look, cell)), "") for cell in cells]
    names = [name if looks.count(name) == 1 else "" for name in looks]
    if cells[0] == "0" and len(cells) > 1:  # The first card's row comes first.
        names[0] = "index"
    return Columns(("timestamp", *names), ",", False)


def numbers(row: dict[str, str], wanted: dict[str, tuple[str, ...]]) -> dict[str, float]:
    values = {}
    for key, names in wanted.items():
        for name in names:
            if name in row and (found := _NUMBER.fullmatch(row[name])):
                digits = found[1]
                if key.endswith(("_mib", "_mhz")):  # These have one decimal at most, so a mark may group thousands.
                    digits = re.sub(r"[ ,.'](?=\d{3})", "", digits)
                values[key] = float(digits.replace(",", "."))
                break
    return values
