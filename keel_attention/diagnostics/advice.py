"""What Keel tells a user after an incident. It prints commands and never runs them.

Incidents and cards come from files, so any value may be missing or of the wrong type.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

from .. import command_line
from ..safety.fatal_errors import UNKNOWN_ERROR, name_error
from .readers.model import number
from .readers.timestamps import format_time

Facts = dict[str, Any]

PAGING_STEP = "Start ComfyUI with --disable-dynamic-vram and repeat the render, to rule weight paging in or out."
_LIMIT_SHARE = 0.83
_PLAUSIBLE_WATTS = 20, 2000
_LAPTOP = re.compile(r"Laptop|Mobile|Max-Q Design")
# A sampler's attention can bypass Keel, and a VAE's always does.
_MAY_HIDE_ATTENTION = re.compile(r"sampler(?!select)|vae(?!loader)", re.IGNORECASE)


def part(facts: Any, key: str) -> Facts:
    value = facts.get(key) if isinstance(facts, dict) else None
    return value if isinstance(value, dict) else {}


def name_device(device: Facts) -> str:
    index = number(device.get("index", device.get("smi_index")))
    name = f" ({device['name']})" if device.get("name") else ""
    return f"the GPU{name}" if index is None else f"GPU {index:.0f}{name}"


def blind_spot(unobserved: Any, node: Any, node_observed: bool) -> str | None:
    """Why Keel cannot vouch that no INT8 attention ran, though it saw none."""
    if unobserved:
        return f"Keel did not see all of its attention ({unobserved}), so another INT8 kernel may have run."
    if not node_observed and _MAY_HIDE_ATTENTION.search(str(node)):
        return f"No attention of {node} had passed through Keel, so another INT8 kernel may have run there."
    return None


def error_code(incident: Facts) -> int:
    found = re.match(r"CUDA error (\d{1,4})", str(incident.get("detail")))
    return int(found[1]) if found else 0


def is_serious(incident: Facts) -> bool:
    return incident.get("kind") != "process_died"


def is_unresolved(incident: Facts) -> bool:
    """Keel 0.1.0 marked an incident as lifted only by ending its safe mode."""
    lifted = incident.get("lifted") or (part(part(incident, "device"), "int8") and not incident.get("safe_mode"))
    return is_serious(incident) and not lifted


def describe_incident(incident: Facts) -> str:
    """When, what happened, and whether an INT8 kernel had launched."""
    device, kind, time = part(incident, "device"), str(incident.get("kind")), number(incident.get("time")) or 0
    if kind == "unreadable":
        return "Part of the state folder cannot be read, so Keel cannot tell whether this card has crashed under INT8."
    if kind == "damaged" and not device:
        return (
            "An incident's files are damaged, or the disk was too full for them, "
            "so Keel cannot tell what happened, or whether an INT8 kernel had run."
        )
    what = {
        "device_lost": f"{name_device(device)} stopped answering",
        "fatal_error": f"{name_device(device)} had a fatal error",
        "reboot": "the machine went down",
        "damaged": "there was an incident, whose file is damaged,",
    }.get(kind, "the process ended without finishing")
    when = format_time(time + (number(incident.get("utc_offset")) or 0))[:19]
    text = f"At {when}, during a {incident.get('activity') or 'render'}, {what}"
    if node := incident.get("node"):
        text += f" in {node}"
    if detail := name_error(code) if (code := error_code(incident)) else incident.get("detail"):
        text += f": {detail}"
    text = text.rstrip(",")

    if kind == "process_died":
        return f"{text}. A closed console, End Task or a shutdown does that, so nothing is switched off."
    if int8 := part(device, "int8"):
        seconds = max(0, time - (number(int8.get("time")) or time))
        return f"{text}. An INT8 attention kernel ({int8.get('by')}) had first launched {seconds:.1f} s before."
    if unseen := blind_spot(incident.get("unobserved"), node, incident.get("node_observed") is not False):
        return f"{text}. {unseen} Keel's own had not, so they stay on."
    return f"{text}. No INT8 attention kernel had launched in it through Keel, so INT8 attention stays on."


def _target(device: Facts) -> str:
    """nvidia-smi's option for this card. Its numbers are not CUDA's."""
    index, several = device.get("smi_index"), device.get("one_of_several") is True
    if type(index) is not int:
        return " -i INDEX" if several else ""
    return f" -i {index}" if index > 0 or several else ""


def _watts(device: Facts, key: str) -> float | None:
    value = number(device.get(key))
    return value if value and _PLAUSIBLE_WATTS[0] <= value <= _PLAUSIBLE_WATTS[1] else None


def _clock_limit_step(device: Facts) -> str:
    # Under load a laptop's card runs far below its top clock, so a share of that might change nothing.
    loaded = number(device.get("clock_under_load_mhz")) or 0
    mhz = round(_LIMIT_SHARE * loaded, -1) if 1000 <= loaded <= 5000 else 1500
    target = _target(device)
    return (
        f"A laptop refuses a power limit, so limit the clock, as administrator: `nvidia-smi -lgc 0,{mhz:.0f}{target}`. "
        f"It lasts until the next reboot or `nvidia-smi -rgc{target}`. It is a test, and not a known cure."
    )


def limit_step(device: Facts) -> str:
    """The command for about 83% of the card's default power limit, within its range."""
    if _LAPTOP.search(str(device.get("name"))):
        return _clock_limit_step(device)
    limit, lowest, target = _watts(device, "power_limit_w"), _watts(device, "power_min_w"), _target(device)
    if not (usual := _watts(device, "power_default_w") or limit):
        return (
            "Lower the power limit to about 83%. Read the default and the minimum with "
            f"`nvidia-smi -q -d POWER{target}`, then run nvidia-smi -pl WATTS{target} as administrator."
        )
    watts = max(round(_LIMIT_SHARE * usual), math.ceil(lowest or 0))
    watts = min(watts, math.floor(_watts(device, "power_max_w") or watts))
    if limit and limit <= watts:
        return (
            f"The power limit was already down to {limit:.0f} W, of a default {usual:.0f} W. "
            "Check the card's power cables, and remove any overclock or undervolt."
        )
    refused = "" if lowest else " If that is refused, take the minimum that `nvidia-smi -q -d POWER` shows."
    return (
        f"Lower the power limit from {limit or usual:.0f} W, as administrator: `nvidia-smi -pl {watts}{target}`."
        f"{refused} It lasts until the next reboot. It has helped on other cards, and is not a known cure."
    )


def soak_step() -> str:
    return f"Try the card under sustained INT8 load, without ComfyUI: `{command_line('soak')}`"


def incident_steps(incident: Facts) -> list[str]:
    device, kind = part(incident, "device"), incident.get("kind")
    lift = f"use lift_incident on the Attention Diagnostics (Keel) node, or run `{command_line('reset')}`"
    if kind == "process_died":
        return []
    if kind == "unreadable":
        return ["Give this user access to the state folder, or set KEEL_HOME to another."]
    steps = [f"See the order of events: `{command_line('analyze')}`"]
    if kind != "damaged":
        if kind != "fatal_error" or error_code(incident) == UNKNOWN_ERROR:
            steps.append(limit_step(device))
        steps.append(soak_step() if part(device, "int8") else PAGING_STEP)
    if incident.get("safe_mode") is True:
        precise = "One affected card survived two renders on a kernel of that kind."
        steps += [f"Once safe mode is lifted, try 'keel precise' on the node. {precise}", f"To lift safe mode, {lift}"]
    elif is_unresolved(incident):
        steps.append(f"When it is dealt with, {lift}")
    return steps


def number_steps(steps: Iterable[str], indent: str = "") -> str:
    return "".join(f"\n{indent}{place}. {step}" for place, step in enumerate(steps, 1))
