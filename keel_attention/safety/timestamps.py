"""Dates and times as ComfyUI, nvidia-smi and spreadsheets write them."""

import re
from datetime import datetime, timedelta

STAMP = re.compile(
    r"(?P<date>(\d{1,4})([-/.])(\d{1,2})\3(\d{1,4}))[ T]+(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?P<fraction>[.,]\d+)?)?(?: ?(?P<half>[AP]M))?(?P<zone>Z|[+-]\d\d:?\d\d)?",
    re.IGNORECASE,
)


def wall_time(stamp: re.Match[str]) -> dict[str, float]:
    """Seconds on the wall clock, and how much later the true time may be."""
    year, month, day = (int(stamp[group]) for group in (2, 4, 5))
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
        time = time.replace(tzinfo=datetime.strptime(stamp["zone"].upper(), "%z").tzinfo).astimezone()
    fraction = float("0." + stamp["fraction"][1:]) if stamp["fraction"] else 0
    slack = 0 if stamp["fraction"] else 1 if stamp["second"] else 60
    return {
        "time": (time.replace(tzinfo=None) - datetime(1970, 1, 1)) / timedelta(seconds=1) + fraction,
        "slack": slack,
    }
