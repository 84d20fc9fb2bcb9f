"""Dates and times as ComfyUI, nvidia-smi, Windows, Linux and spreadsheets write them."""

import re
from datetime import datetime, timedelta

STAMP = re.compile(
    r"(?P<date>(\d{1,4})([-/.])(\d{1,2})\3(\d{1,4}))[ T]+(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?(?: ?(?P<half>[AP]M))?(?P<zone>Z|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
# C's asctime, and syslog, which leaves the year out. strptime would expect the months in the user's language.
ASCTIME = re.compile(rf"({'|'.join(_MONTHS)}) +(\d\d?) (\d\d):(\d\d):(\d\d)(?:\.\d+)?(?: (?P<year>\d{{4}})\b)?")
_EPOCH = datetime(1970, 1, 1)
_YEAR_9999 = 2.5e11


def wall_time(stamp: re.Match[str]) -> tuple[float, float]:
    """For a match of STAMP: seconds on the wall clock, and how much later the true time may be."""
    year, month, day = int(stamp[2]), int(stamp[4]), int(stamp[5])
    if len(stamp[2]) < 4:
        first, second, year = year, month, day + 2000 * (day < 100)
        if stamp[3] != "." and first != second and max(first, second) <= 12:
            raise ValueError(f"'{stamp['date']}' could be day or month first; save dates as year/month/day")
        day, month = (second, first) if second > 12 else (first, second)
    hour = int(stamp["hour"])
    if stamp["half"]:
        hour = hour % 12 + 12 * (stamp["half"].upper() == "PM")
    time = datetime(year, month, day, hour, int(stamp["minute"]), int(stamp["second"] or 0))
    if stamp["zone"]:
        zone = datetime.strptime(stamp["zone"].upper(), "%z").tzinfo
        time = time.replace(tzinfo=zone).astimezone().replace(tzinfo=None)
    fraction = float("0." + stamp["fraction"][1:]) if stamp["fraction"] else 0
    return (time - _EPOCH).total_seconds() + fraction, 0 if stamp["fraction"] else 1 if stamp["second"] else 60


def asctime_seconds(stamp: re.Match[str]) -> float:
    """For a match of ASCTIME. Without a year, only differences mean anything."""
    day, hour, minute, second = map(int, stamp.groups()[1:5])
    time = datetime(int(stamp["year"] or 1972), _MONTHS.index(stamp[1]) + 1, day, hour, minute, second)
    return (time - _EPOCH).total_seconds()


def find_time(text: str) -> tuple[float | None, float]:
    """The first full date and time in `text`, with its slack. Raises ValueError for one that is unclear."""
    if (stamp := ASCTIME.search(text)) and stamp["year"]:
        return asctime_seconds(stamp), 1
    return wall_time(stamp) if (stamp := STAMP.search(text)) else (None, 0)


def format_time(seconds: float) -> str:
    time = _EPOCH + timedelta(milliseconds=round(1000 * min(max(seconds, 0), _YEAR_9999)))
    return time.isoformat(" ", "milliseconds")
