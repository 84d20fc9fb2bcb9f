"""Lays the report out. Its first line is the gravest thing that it has to say."""

import functools
import sys

from .advice import Facts, is_unresolved, name_device, number_steps, part
from .readers.model import number

_GRAVEST_FIRST = ("faulted", "safe_mode", "incident", "refused", "partly_refused", "problem", "untested", "ready")
_THROTTLE_REASONS = (
    *("idle", "application clocks", "power cap", "hardware slowdown", "sync boost", "software thermal"),
    *("hardware thermal", "power brake", "display clocks", "board limit", "reliability"),
)


def shell_note(text: str) -> str:
    """PowerShell neither expands %USERPROFILE% nor runs a quoted path."""
    needed = sys.platform == "win32" and any(mark in text for mark in ('`"', 'run "', '"%USER', "%USERNAME%"))
    return "\n\nPaste the commands into Command Prompt, not PowerShell." if needed else ""


def _show(facts: Facts, key: str, unit: str = "") -> str:
    value = facts.get(key)
    if value is None or isinstance(value, bool):
        return "unknown" if value is None else "on" if value else "off"
    return f"{value:.4g}{unit}" if isinstance(value, float) else f"{value}{unit}"


def _summary(report: Facts) -> str:
    incident, driver = report["last_incident"] or {}, report["driver"]
    problems = list(report["problems"])
    lines: list[tuple[str, str]] = []
    for device in report["devices"]:
        verdict = device["verdict"]
        rank = "incident" if verdict["open_incident"] else verdict["state"]
        lines.append((rank, f"{name_device(device)}: {verdict['text']}{number_steps(verdict['next_steps'], '  ')}"))
    if driver is None:
        lines.append(("refused", f"PyTorch attention only. {problems.pop(0)}"))
    elif not report["devices"]:
        absence = driver["absence"] or "the driver lists none"
        lines.append(("refused", f"No NVIDIA GPU: {absence}. Keel's nodes use PyTorch attention."))
    device = part(incident, "device")
    if incident and is_unresolved(incident) and not incident["card_is_listed"]:
        if driver and incident.get("kind") == "device_lost":
            missing = f"{name_device(device)} is missing since the last incident. If it is still fitted, reboot."
            lines.append(("faulted", missing))
        elif device or not report["devices"]:
            lines.append(("incident", incident["text"]))
    if causes := (report["last_render"] or {}).get("unobserved"):
        cause = causes[0] if isinstance(causes, list) else causes
        lines.append(("problem", f"Keel did not see all of the last render's attention: {cause}."))
    lines += [("problem", problem) for problem in problems]
    lines.sort(key=lambda line: (*_GRAVEST_FIRST, line[0]).index(line[0]))
    return "\n".join(text for _, text in lines)


def _kernels(device: Facts) -> str:
    lines = [f"Kernels on GPU {device['index']}"]
    for name, result in device["kernels"].items():
        error = number(result.get("error_percent")) or 0
        outcome = f": {result['reason']}" if "reason" in result else f", error {error:.1f}%"
        lines.append(f"{name:36} {result['state']}{outcome}")
    return "\n  ".join(lines)


def _versions(report: Facts) -> str:
    lines = ["Versions", *(f"{name} {version}" for name, version in sorted(report["versions"].items()))]
    if driver := report["driver"]:
        lines.append(f"NVIDIA driver {_show(driver, 'version')}, for CUDA {_show(driver, 'cuda')}")
        lines.append(f"kernel build {driver['kernel_build']}")
    return "\n  ".join(lines)


def _last_render(usage: Facts | None) -> str:
    if usage is None:
        return "Last render\n  none is recorded, or it did not finish"
    forms = {"calls": "calls on {}: {}", "kernels": "calls of the kernel {}: {}", "fallbacks": "fallbacks ({1}): {0}"}
    lines = [form.format(*item) for key, form in forms.items() for item in part(usage, key).items()]
    if lines:
        lines.append(f"peak scratch {(number(usage.get('peak_scratch_bytes')) or 0) / 1e6:.1f} MB")
    if isinstance(causes := usage.get("unobserved"), list):
        lines += [f"not seen by Keel: {cause}" for cause in causes]
    return "\n  ".join(["Last render", *(lines or ["no attention calls"])])


def _comparison(rows: list[Facts]) -> str:
    lines = ["Speed and error"]
    for row in rows:
        error = number(row.get("error"))
        figures = _show(row, "note") if error is None else f"{_show(row, 'ms', ' ms')}, error {error:.2%}"
        lines.append(f"{_show(row, 'backend'):16} {figures}")
    return "\n  ".join(lines)


def _hardware(device: Facts) -> str:
    show = functools.partial(_show, device)
    watts, mhz = functools.partial(show, unit=" W"), functools.partial(show, unit=" MHz")
    throttling = "unknown"
    if (mask := device.get("throttle")) is not None:
        throttling = ", ".join(name for bit, name in enumerate(_THROTTLE_REASONS) if mask >> bit & 1) or "none"
    lines = [
        name_device(device),
        show("capability"),
        f"memory {show('memory_mib', ' MiB')} used of {show('memory_total_mib', ' MiB')}; "
        f"shared memory {show('shared_bytes_per_block', ' bytes')} a block; {show('multiprocessors', ' SMs')}",
        f"driver model {show('driver_model')}; watchdog {show('watchdog')}",
        f"power {watts('power_w')}; limit {watts('power_limit_w')}, default {watts('power_default_w')}, "
        f"range {watts('power_min_w')} to {watts('power_max_w')}; temperature {show('temperature_c', ' C')}",
        f"core clock {mhz('clock_mhz')} of {mhz('clock_max_mhz')}, offset {mhz('clock_offset_mhz')}; memory clock "
        f"{mhz('memory_clock_mhz')} of {mhz('memory_clock_max_mhz')}, offset {mhz('memory_clock_offset_mhz')}",
        f"throttling: {throttling}",
        f"PCIe generation {show('pcie_generation')} of {show('pcie_max_generation')}, "
        f"lanes {show('pcie_width')} of {show('pcie_max_width')}, replays {show('pcie_replays')}",
    ]
    if rule := device["size_rule"]:
        lines.append(f"size rule: {rule['summary']}")
    return "\n  ".join(lines)


def render(report: Facts) -> str:
    summary, incident = _summary(report), report["last_incident"] or {"text": "none", "next_steps": []}
    steps = [] if all(step in summary for step in incident["next_steps"]) else incident["next_steps"]
    sections = [
        summary,
        *(_kernels(device) for device in report["devices"] if device["kernels"]),
        _versions(report),
        _last_render(report["last_render"]),
        f"Last incident\n  {incident['text']}{number_steps(steps, '  ')}",
        *([_comparison(report["comparison"])] if report["comparison"] else []),
        *map(_hardware, report["devices"]),
    ]
    text = "\n\n".join(sections)
    return text + shell_note(text)
