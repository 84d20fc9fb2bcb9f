"""The evidence that `analyze` takes from the state folder. No record ever stands in for another."""

from ...safety.state import home
from .. import advice, history, readers
from ..advice import Facts
from ..readers.model import Source, number
from ..readers.record import Record


def _retell(incident: Facts, name: str) -> Source:
    """What the incident itself says, as if it were a record."""
    device, time, kind = advice.part(incident, "device"), number(incident.get("time")) or 0, incident.get("kind")
    reader = Record(name)
    header = {key: incident.get(key) for key in ("activity", "utc_offset", "unobserved")}
    launch = number(advice.part(device, "int8").get("time"))
    reader.add(header | {"type": "begin", "time": launch or time, "devices": [device]})
    at = {"time": time, "device": device.get("index")}
    if incident.get("node"):
        reader.add(at | {"type": "node", "text": incident["node"]})
        reader.source.place = str(incident["node"]), incident.get("node_observed") is not False
    if kind == "fatal_error":
        reader.add(at | {"type": "fatal", "text": incident.get("detail")})
    elif kind == "device_lost":
        reader.add(at | {"type": "sample", "state": "lost"})
    else:
        reader.add(at | {"type": "aftermath", "kind": kind})
    (source,) = reader.finish()
    source.start_dropped = True
    return source


def _damaged(name: str, trouble: str) -> Source:
    source = Source(name, "record")
    source.note(trouble, blind=True)
    return source


def sources() -> list[Source]:
    """The last incident's record, else the last render's. Raises ValueError if there is neither."""
    status = history.status()
    incident = history.last_incident(status["incidents"])
    if incident and incident.get("kind") == "unreadable":
        return [_damaged("the state folder", " ".join(status["problems"]).rstrip("."))]
    problems: list[str] = []
    last = history.last_record(problems)[0]
    # Without the native module, nothing has yet made an incident of a crash.
    unjudged = "faults" not in status and last and (home() / "markers" / f"{last}.json").exists()
    if incident and unjudged and not incident.get("safe_mode"):
        incident = None
    record_id = incident.get("record") if incident else last
    if not incident and not record_id:
        advised = "name a record, a ComfyUI log or an nvidia-smi CSV"
        raise ValueError(" ".join(problems) or f"there is no record in {home()} yet; {advised}")

    name, trouble = f"{record_id}.jsonl", "this record is missing, or the work kept none"
    try:
        found = [each for each in readers.read(history.record_files(record_id)) if each.kind == "record"]
        trouble = "this record is damaged" if history.record_files(record_id) else trouble
    except (OSError, ValueError):
        found, trouble = [], "this record is damaged"
    if found and (not incident or not advice.is_serious(incident) or any(each.failures for each in found)):
        return found
    if not incident or incident.get("kind") == "damaged":
        return [*found, _damaged(name, "the incident's file is damaged" if incident else trouble)]
    source = _retell(incident, name)
    source.note(f"{trouble}, so only the incident's own summary is read")
    return [source]
