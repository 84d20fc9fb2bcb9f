"""Tells the crash marker and the flight recorder what ComfyUI is doing, from a prompt's very start.

A node cannot do that: it may be cached, or run only after the text encoder. ComfyUI announces prompts to cache
providers and nodes to progress handlers, so Keel is one of each.
"""

import asyncio
import logging
from collections.abc import Collection
from typing import Any

from comfy_execution.cache_provider import CacheProvider, register_cache_provider, unregister_cache_provider
from comfy_execution.progress import ProgressHandler, add_progress_handler, get_progress_state

from keel_attention import safety

from ..attention import choices
from ..attention.sampling import Sampling
from ..ui import feedback, status_text
from . import bypass, graphs, switch


class _LogWatch(logging.Handler):
    """Passes warnings and errors on: aimdo's failed allocations, and the CUDA errors of other nodes."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            safety.note_log(record.getMessage())
        except Exception:
            self.handleError(record)


class _NodeWatch(ProgressHandler):
    """Records each node's start, and notices a sampler that Keel has no part in."""

    def __init__(self, get_node: graphs.GetNode) -> None:
        super().__init__("keel")
        self._get_node = get_node
        self._sampler: tuple[str, int, str] | None = None  # Its id, the runs before it, and why Keel may miss it.

    def start_handler(self, node_id: str, *_state: Any) -> None:
        node = self._get_node(node_id)
        assert node is not None
        label = f"{node['class_type']} #{node_id}"
        safety.note_node(label)
        self._sampler = None
        if not graphs.may_sample(node, self._get_node):
            return
        if switch.spared(node, self._get_node):
            safety.note_unobserved(f"the attention node of {label} is bypassed")
            status_text.show(switch.ID_PREFIX, [switch.TURNED_OFF])
        else:
            cause = f"{label} has a sampler of its own, as WanVideoWrapper does, or drops the model's patches"
            if not graphs.gets_model_from_keel(node, self._get_node):
                cause = f"the model of {label} does not pass through Keel's node, or is a plugin's own kind"
                safety.note_unobserved(cause)  # Now, since the card may go before the first step ends.
            self._sampler = (node_id, Sampling.runs_begun, cause)

    def update_handler(self, node_id: str, *_progress: Any, **_preview: Any) -> None:
        if self._sampler and self._sampler[:2] == (node_id, Sampling.runs_begun):
            bypass.report(self._sampler[2])
            self._sampler = None


class PromptWatch(CacheProvider):
    """Records the prompts that hold a node of one of the given types, or sample under the switch. It caches nothing."""

    def __init__(self, node_types: Collection[str]) -> None:
        self._node_types = node_types
        self._log_watch = _LogWatch(logging.WARNING)
        self._pending: asyncio.Handle | None = None
        self._model_nodes: list[str] = []

    def on_prompt_start(self, prompt_id: str) -> None:
        # The prompt's progress registry does not exist yet. It does at the executor's next pause, before any node runs.
        self._pending = asyncio.get_running_loop().call_soon(self._begin)
        # While there is any provider, ComfyUI hashes every node's ancestry three times: seconds, in a large graph. So
        # Keel steps out for the prompt, wherever that has a task of its own whose end can stand for the announcement.
        task: Any = asyncio.current_task()
        if task.get_coro().__name__ == "execute_async":
            unregister_cache_provider(self)
            task.add_done_callback(lambda _task: self._rejoin(prompt_id))

    def _rejoin(self, prompt_id: str) -> None:
        register_cache_provider(self)
        self.on_prompt_end(prompt_id)

    def _begin(self) -> None:
        graph = get_progress_state().dynprompt
        nodes = {node_id: graph.get_node(node_id) for node_id in sorted(graph.all_node_ids())}

        def get_node(node_id: str) -> graphs.Node | None:  # Nodes may add nodes as they run.
            return graph.get_node(node_id) if graph.has_node(node_id) else None

        ours = [node_id for node_id, node in nodes.items() if node["class_type"] in self._node_types]
        attention = [node_id for node_id in ours if nodes[node_id]["class_type"] == graphs.ATTENTION_NODE]
        self._model_nodes = attention + [key for key in ours if nodes[key]["class_type"] == "KeelAttentionCompare"]
        status_text.clear(
            [node_id for node_id in attention if not switch.added(node_id)] or attention or [switch.ID_PREFIX]
        )
        if not ours and not (switch.is_on() and any(graphs.may_sample(node, get_node) for node in nodes.values())):
            return
        safety.begin_prompt()
        add_progress_handler(_NodeWatch(get_node))
        logging.getLogger().addHandler(self._log_watch)
        if default := choices.hosts_int8_default():
            safety.note_unobserved(f"ComfyUI's default attention is {default}, which runs whatever nodes miss")
        for node_id in ours:
            status_text.show(node_id, feedback.notices())

    def on_prompt_end(self, prompt_id: str) -> None:
        if self._pending:
            self._pending.cancel()  # A prompt that fails before that pause must leave no marker behind.
        logging.getLogger().removeHandler(self._log_watch)
        safety.end_prompt()
        while self._model_nodes:
            node_id = self._model_nodes.pop()
            feedback.show_if_idle(node_id, get_progress_state().dynprompt, explain=not switch.added(node_id))
        status_text.clear()

    def should_cache(self, *_entry: Any) -> bool:
        return False

    async def on_lookup(self, *_entry: Any) -> None:
        """Never called, since `should_cache` declines."""

    async def on_store(self, *_entry: Any) -> None:
        """Never called, since `should_cache` declines."""
