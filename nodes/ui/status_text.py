"""Where the nodes' texts go: to the browser as they change, and into the prompt's entry in ComfyUI's queue.

ComfyUI serves that entry under /queue and then under /history, so API users and a reloaded page read it there.
"""

import logging
import sys
from collections.abc import Iterable
from typing import Any

from keel_attention.diagnostics import privacy

from ..host import graphs, switch, workflow

STATUS_EVENT = "keel.status"  # web/keel.js draws it.
ENTRY_KEY = "keel_status"
_PROMPT, _EXTRA_DATA = 2, 3  # Their places in a queue entry.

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
    """It leaves the machine, in screenshots and through /history, so it holds no user name."""
    return privacy.anonymous_text("\n\n".join([*_alerts_of(node_id), *_paragraphs.get(node_id, ())]))


def _alerts_of(node_id: str) -> list[str]:
    return list(map(privacy.anonymous_text, _alerts)) if node_id in _alerted_nodes else []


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
    texts = {each: text_of(each) for each in list(_paragraphs)}
    status = {"node": node_id, "text": texts[node_id], "alerts": _alerts_of(node_id), "workflow": None, "label": ""}
    with host.prompt_queue.mutex:
        for entry in host.prompt_queue.currently_running.values():
            entry[_EXTRA_DATA][ENTRY_KEY] = texts
            status |= {"workflow": workflow.id_of(entry[_EXTRA_DATA]), "label": label(node_id, entry[_PROMPT])}
    host.send_sync(STATUS_EVENT, status, host.client_id)


def _title(node_id: str, node: graphs.Node) -> str:
    return f"{graphs.meta(node).get('title', node['class_type'])} #{node_id}"


def _file_name(node_id: str, loader: graphs.Node) -> str:
    names = (value for value in loader.get("inputs", {}).values() if isinstance(value, str) and "." in value)
    return next(names, _title(node_id, loader))


def label(node_id: str, prompt: dict[str, graphs.Node]) -> str:
    """A heading for a node's text, away from the node. An attention node's names its model and its samplers."""
    if not graphs.is_well_formed(prompt) or (node := prompt.get(node_id)) is None:
        return "Keel"
    if node["class_type"] != graphs.ATTENTION_NODE:
        return _title(node_id, node)
    models = " or ".join(_file_name(key, prompt[key]) for key, _ in graphs.loaders((node_id, 0), prompt.get))
    samplers = [
        _title(key, each)
        for key, each in prompt.items()
        if graphs.may_sample(each, prompt.get) and node_id in graphs.model_sources(each, prompt.get)
    ]
    origin = "Keel's settings" if switch.added(node_id) else _title(node_id, node)
    return f"{models} in {', '.join(samplers) or 'no sampler'}, by {origin}"


async def serve_texts(request: Any) -> Any:
    """The labels and texts of a workflow's running prompt, or else its last, by node."""
    from aiohttp import web

    queue = server().prompt_queue
    with queue.mutex:
        entries = [*(past["prompt"] for past in queue.history.values()), *queue.currently_running.values()]
    for entry in reversed(entries):
        if workflow.id_of(entry[_EXTRA_DATA]) == request.match_info["workflow"]:
            texts = entry[_EXTRA_DATA].get(ENTRY_KEY, {}).items()
            return web.json_response({key: {"text": text, "label": label(key, entry[_PROMPT])} for key, text in texts})
    return web.json_response({})
