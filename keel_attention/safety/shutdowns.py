"""Tells a shutdown from a crash. Windows gives a program no reliable notice of one, but it logs both."""

import os
import subprocess
import sys
import time
from xml.etree import ElementTree

# Linux sends SIGTERM, which the marker notices by itself.
WEVTUTIL = [os.path.expandvars(r"%SystemRoot%\System32\wevtutil.exe")] if sys.platform == "win32" else None
# By provider and id. Windows logs the first two when it starts after anything but a shutdown.
CRASH_EVENTS = {("Kernel-Power", "41"), ("EventLog", "6008")}
# With Fast Startup, a shutdown only signs the user out.
SHUTDOWN_EVENTS = {("Kernel-General", "13"), ("EventLog", "6006"), ("Winlogon", "7002")}
_MARGIN_SECONDS = 30  # A process can still write a little after the user is signed out.


def event_key(event: ElementTree.Element) -> tuple[str, str]:
    provider = next((each.get("Name", "") for each in event.iterfind("{*}System/{*}Provider")), "")
    return provider.removeprefix("Microsoft-Windows-"), event.findtext("{*}System/{*}EventID", "").strip()


def was_orderly(last_alive: float) -> bool:
    """Whether the first thing that Windows logged after that time was a shutdown. False if that cannot be told."""
    if not WEVTUTIL:
        return False
    known = CRASH_EVENTS | SHUTDOWN_EVENTS
    wanted = " or ".join(f"EventID={identifier}" for _, identifier in known)
    milliseconds = round(1000 * min(max(time.time() - last_alive + _MARGIN_SECONDS, 0), 1e9))
    query = f"*[System[({wanted}) and TimeCreated[timediff(@SystemTime) <= {milliseconds}]]]"
    try:
        listing = subprocess.run(
            [*WEVTUTIL, "qe", "System", f"/q:{query}", "/f:xml", "/c:50"],  # The oldest come first.
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
            check=True,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
        text = listing.stdout.decode("ascii", errors="ignore")
        keys = map(event_key, ElementTree.fromstring(f"<Events>{text}</Events>"))
    except (OSError, subprocess.SubprocessError, ElementTree.ParseError):
        return False
    return next((key in SHUTDOWN_EVENTS for key in keys if key in known), False)
