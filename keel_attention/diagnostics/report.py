"""The report, with nothing private in it, and the part of it that an attention node shows."""

import json
import platform
import runpy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import __version__, command_line, native
from ..call import size_rule
from ..errors import NativeUnavailable
from ..safety import recorder
from ..safety.fatal_errors import describe_fault
from ..safety.state import device_uuids, monitor, refreshed_supervisor, supervisor
from . import advice, history, report_text
from .advice import Facts
from .privacy import printable, redact


@dataclass(frozen=True)
class Report:
    text: str
    data: dict[str, Any]


def _versions() -> dict[str, str]:
    found = {"Keel": __version__, "Python": platform.python_version(), "system": platform.platform()}
    if not (torch := find_spec("torch")) or not torch.origin:
        return found | {"torch": "not installed"}
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))  # Importing torch would take seconds.
    return found | {"torch": build["__version__"], "CUDA runtime": build["cuda"] or "none"}


def _verdict(state: str, text: str, *steps: str) -> Facts:
    return {"state": state, "text": text, "next_steps": list(steps), "open_incident": False}


def _judge_kernels(device: Facts, unsupported: str) -> Facts:
    if unsupported:
        return _verdict("unsupported", f"PyTorch attention only: {unsupported}.")
    results, retest = device["kernels"].values(), f"`{command_line('selftest')}`"
    if failed := [result for result in results if result["state"] == "failed"]:
        reason = failed[0].get("reason")
        return _verdict(
            "refused" if len(failed) == len(results) else "partly_refused",
            f"{len(failed)} of {len(results)} kernels failed the self-test and are not used: {reason}.",
            f"Remove any overclock, update the driver and test again: {retest}",
            "If they fail again, send this report to Keel's maintainers.",
        )
    if untested := [result for result in results if result["state"] == "untested"]:
        step = f"Queue a render, which tests first; or close other GPU programs and run {retest}"
        return _verdict("untested", f"Not tested yet: {untested[0]['reason']}.", step)
    return _verdict("ready", f"Ready: all {len(results)} kernels passed the self-test")


def _judge(device: Facts, status: Facts, all_is_well: bool) -> Facts:
    """`all_is_well` says that nothing else in the report asks for the user's attention."""
    verdict = _judge_kernels(device, device.pop("unsupported"))
    if fault := status["faults"][device["index"]]:
        step = f"Then see the order of events: `{command_line('analyze')}`"
        return _verdict("faulted", f"Stopped. {describe_fault(fault)}", step)
    if device["state"] == "lost":
        return _verdict("faulted", "Lost: the card does not answer.", "Reboot the machine.")
    if incident := status["safe_mode"][device["index"]]:
        text = f"Safe mode: PyTorch attention only. {advice.describe_incident(incident)}"
        return _verdict("safe_mode", text, *advice.incident_steps(incident))
    if verdict["state"] == "ready":
        verdict["text"] += ", and there is nothing to do." if all_is_well else "."
        verdict["text"] += " That shows correct results, not that the card is stable under long load."
    own = [each for each in status["incidents"] if advice.part(each, "device").get("uuid") == device["uuid"]]
    if unresolved := [each for each in own if advice.is_unresolved(each)]:
        verdict["text"] = f"{advice.describe_incident(unresolved[-1])} {verdict['text']}"
        verdict["open_incident"] = True
        verdict["next_steps"][:0] = advice.incident_steps(unresolved[-1])
    return verdict


def _last_render(problems: list[str]) -> Facts | None:
    usage = recorder.usage()
    if usage["calls"] or usage["unobserved"]:
        return usage
    return next((advice.part(entry, "usage") for entry in history.last_record(problems)[1] if "usage" in entry), None)


def build(versions: dict[str, str] | None = None, comparison: list[dict[str, Any]] | None = None) -> Report:
    """`versions` adds the host's; `comparison` is the result of `bench.quick_comparison`."""
    status = history.status()
    data: Facts = {"version": 1, "devices": [], "driver": None}
    try:
        native.load()
        if not device_uuids():  # The driver's version matters most when CUDA finds no card.
            supervisor().observe(monitor().read([], settings=True))
        data |= printable(json.loads(supervisor().hardware()))
        problems = json.loads(supervisor().status())["problems"]
        if data["devices"] and monitor().trouble:
            problems.append(f"The cards' sensors cannot be read: Keel's monitor process {monitor().trouble}.")
    except NativeUnavailable as error:
        problems = [str(error), *status["problems"]]
    incident, last_render = history.last_incident(status["incidents"]), _last_render(problems)
    all_is_well = not (problems or (incident and advice.is_serious(incident)) or (last_render or {}).get("unobserved"))
    all_is_well &= all(device["state"] in ("ok", "unknown") for device in data["devices"])
    for device in data["devices"]:
        device["verdict"] = _judge(device, status, all_is_well)
        device["size_rule"] = size_rule.table(device["index"]) if device["kernels"] else None
    if incident:
        incident = incident | {
            "text": advice.describe_incident(incident),
            "next_steps": advice.incident_steps(incident),
            "card_is_listed": advice.part(incident, "device").get("uuid") in [each["uuid"] for each in data["devices"]],
        }
    data |= {"last_incident": incident, "last_render": last_render, "problems": problems}
    data = redact(data | {"versions": _versions() | (versions or {}), "comparison": comparison or []})
    return Report(report_text.render(data), data)


def notices(*, forced: bool = False) -> list[str]:
    """`forced` adds the refusals that this prompt overrode, for a node whose safe_mode is off."""
    if not (watch := refreshed_supervisor()):
        return ["Without Keel's native module, crashes are not remembered."]
    status = printable(json.loads(watch.status()))
    texts = []
    for index, (fault, incident) in enumerate(zip(status["faults"], status["safe_mode"], strict=True)):
        if fault:
            texts.append(describe_fault(fault))
        elif incident:
            story = advice.describe_incident(incident) + advice.number_steps(advice.incident_steps(incident))
            texts.append(f"Safe mode: GPU {index} uses PyTorch attention wherever safe_mode is on. {story}")
    texts += map(advice.describe_incident, status["news"])
    texts += [f"Run anyway, since safe_mode is off: {refusal}" for refusal in status["forced"] if forced]
    return [*texts, *status["problems"]]
