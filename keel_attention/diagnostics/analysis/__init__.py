"""What a set of files can and cannot say about a lost GPU. It needs no native module."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...safety.state import refreshed_supervisor
from .. import readers
from ..advice import Facts
from ..privacy import redact
from . import answers, case, own_record, timeline
from .timeline import text

_FROM_THIS_MACHINE = ("name", "power_limit_w", "power_default_w", "power_min_w", "power_max_w")


def _card_to_advise_on(found: case.Case) -> Facts:
    """The files' facts, and then this machine's if it has the same card."""
    facts = found.facts | {"clock_under_load_mhz": found.alive[1].get("clock_mhz") if found.alive else None}
    if not found.failures or not (watch := refreshed_supervisor()):
        return facts
    fitted = json.loads(watch.hardware())["devices"]
    key = next((key for key in ("uuid", "name") if key in facts), None)
    if key:
        same = [device for device in fitted if device[key] == facts[key]]
    else:  # Files that describe a card without naming it may be from another machine.
        same = [] if facts.keys() & {*_FROM_THIS_MACHINE} or facts.get("smi_index") else fitted
    if len(same) != 1:
        return facts
    return {key: same[0].get(key) for key in (*_FROM_THIS_MACHINE, "smi_index", "one_of_several")} | facts


def analyze(paths: Sequence[Path], with_own_record: bool = False) -> dict[str, Any]:
    """The result is fit to post. Raises OSError or ValueError, naming the file."""
    sources = readers.read(paths)
    if with_own_record or not paths:
        sources += own_record.sources()
    found = case.build(sources)
    int8 = answers.int8_launched(found)
    files = [
        {key: getattr(source, key) for key in ("name", "kind", "samples", "events", "peaks")}
        | {"not_understood": source.notes}
        for source in found.sources
    ]
    analysis = {
        "version": 1,
        "files": files,
        "timeline": timeline.events(found),
        "failure": answers.failure(found),
        "int8_launched": int8,
        "aimdo_order": answers.aimdo_order(found),
        "next_steps": answers.next_steps(found, _card_to_advise_on(found), int8["answer"]),
    }
    return dict(redact(analysis))
