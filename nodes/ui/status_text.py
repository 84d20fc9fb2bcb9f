"""Where the nodes' texts go: to the browser as they change, and into the prompt's entry in ComfyUI's queue.

ComfyUI serves that entry under /queue and then under /history, so API users and a reloaded page read it there.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

STATUS_EVENT = "keel.status"  # web/keel.js draws it.
ENTRY_KEY = "keel_status"
_EXTRA_DATA = 3  # Its place in a queue entry.

_paragraphs: dict[str, list[str]] = {}  # By node.
_alerts: list[str] = []
_alerted_nodes: list[str] = []


def server() -> Any:
    """ComfyUI's server, or None in a program that uses only its models."""
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def clear(alerted_nodes: Iterable[str] = ()) -> None:
    """Start a prompt, whose alerts the given nodes will show."""
    _paragraphs.clear()
    _alerts.clear()
    _alerted_nodes[:] = alerted_nodes


def text_of(node_id: str) -> str:
    return "\n\n".join([*_alerts_of(node_id), *_paragraphs.get(node_id, ())])


def _alerts_of(node_id: str) -> list[str]:
    return list(_alerts) if node_id in _alerted_nodes else []


def alert(text: str) -> None:
    """Put a line above the attention nodes' texts for the rest of the prompt."""
    if text not in _alerts:
        _alerts.append(text)
        logging.getLogger("keel").warning(text)
        for node_id in _alerted_nodes:
            show(node_id, _paragraphs.get(node_id, ()))


def show(node_id: str | None, paragraphs: Iterable[str]) -> None:
    """Replace the text on a node. Outside a graph there is no node."""
    if node_id is None or (host := server()) is None:
        return
    _paragraphs[node_id] = list(paragraphs)
    texts, workflow = {each: text_of(each) for each in list(_paragraphs)}, None
    with host.prompt_queue.mutex:
        for entry in host.prompt_queue.currently_running.values():
            entry[_EXTRA_DATA][ENTRY_KEY] = texts
            workflow = _workflow_id(entry[_EXTRA_DATA])
    status = {"node": node_id, "text": texts[node_id], "workflow": workflow, "alerts": _alerts_of(node_id)}
    host.send_sync(STATUS_EVENT, status, host.client_id)


def _workflow_id(extra_data: dict[str, Any]) -> Any:
    """The browser sends its workflow with a prompt. An API client may send anything, or nothing."""
    try:
        return extra_data["extra_pnginfo"]["workflow"]["id"]
    except (KeyError, TypeError):
        return None


async def serve_texts(request: Any) -> Any:
    """The texts of a workflow's running prompt, or else its last, by node."""
    from aiohttp import web

    queue = server().prompt_queue
    with queue.mutex:
        entries = [*(past["prompt"] for past in queue.history.values()), *queue.currently_running.values()]
    wanted = request.match_info["workflow"]
    extras = (entry[_EXTRA_DATA] for entry in reversed(entries))
    texts = (extra.get(ENTRY_KEY) for extra in extras if _workflow_id(extra) == wanted)
    return web.json_response(next(texts, None) or {})
