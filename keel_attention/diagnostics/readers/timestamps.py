"""Dates and times as ComfyUI, nvidia-smi, Windows, Linux and spreadsheets write them."""

import re
from datetime import datetime, timedelta

STAMP = re.compile(
    r"(?P<date>\d{1,4}([-/.])\d\d?\2\d{1,4})[ T]+(?P<H>\d\d?):(?P<M>\d\d)(?::(?P<S>\d\d)(?:[.,](?P<f>\d{1,6})\d*)?)?"
    r"(?:\s?(?P<half>[AP])\.?\s?M\b\.?)?(?P<z>Z|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)
# C's asctime, and syslog, which leaves the year out.
ASCTIME = re.compile(
    r"((?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec) +\d\d? \d\d:\d\d:\d\d)(?:\.\d+)?(?: (?P<year>\d{4})\b)?"
)
_EPOCH = datetime(1970, 1, 1)
_YEAR_9999 = 2.5e11


def _seconds(fields: dict[str, str]) -> float:
    """`fields` gives the text for each of strptime's directives."""
    time = datetime.strptime(" ".join(fields.values()), " ".join(fields))
    return ((time.astimezone().replace(tzinfo=None) if time.tzinfo else time) - _EPOCH).total_seconds()


def wall_time(stamp: re.Match[str]) -> tuple[float, float]:
    """For a match of STAMP: seconds on the wall clock, and how much later the true time may be."""
    first, second, third = stamp["date"].split(stamp[2])
    fields = {"%Y": first, "%m": second, "%d": third}
    if len(first) < 4:
        if stamp[2] != "." and int(first) != int(second) and max(int(first), int(second)) <= 12:
            raise ValueError(f"'{stamp['date']}' could be day or month first; save dates as year/month/day")
        day, month = (second, first) if int(second) > 12 else (first, second)
        fields = {"%Y" if len(third) == 4 else "%y": third, "%m": month, "%d": day}
    fields |= {"%I": stamp["H"], "%p": stamp["half"] + "M"} if stamp["half"] else {"%H": stamp["H"]}
    fields |= {f"%{name}": stamp[name].upper() for name in "MSfz" if stamp[name]}
    return _seconds(fields), 0 if stamp["f"] else 1 if stamp["S"] else 60


def asctime_seconds(stamp: re.Match[str]) -> float:
    """For a match of ASCTIME. Without a year, only differences mean anything."""
    return _seconds({"%Y": stamp["year"] or "1972", "%b %d %H:%M:%S": stamp[1]})


def find_time(text: str) -> tuple[float | None, float]:
    """The first full date and time in `text`, with its slack. Raises ValueError for one that is unclear."""
    if (stamp := ASCTIME.search(text)) and stamp["year"]:
        return asctime_seconds(stamp), 1
    return wall_time(stamp) if (stamp := STAMP.search(text)) else (None, 0)


def format_time(seconds: float) -> str:
    time = _EPOCH + timedelta(milliseconds=round(1000 * min(max(seconds, 0), _YEAR_9999)))
    return time.isoformat(" ", "milliseconds")
