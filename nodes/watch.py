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

from . import feedback


class _LogWatch(logging.Handler):
    """Passes warnings and errors on: aimdo's failed allocations, and the CUDA errors of other nodes."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            safety.note_log(record.getMessage())
        except Exception:
            self.handleError(record)


class _NodeWatch(ProgressHandler):
    def __init__(self, graph: Any) -> None:
        super().__init__("keel")
        self._graph = graph

    def start_handler(self, node_id: str, *_state: Any) -> None:
        safety.note_node(f"{self._graph.get_node(node_id)['class_type']} #{node_id}")


class PromptWatch(CacheProvider):
    """Records the prompts that hold a node of one of the given types. It caches nothing."""

    def __init__(self, node_types: Collection[str]) -> None:
        self._node_types = node_types
        self._log_watch = _LogWatch(logging.WARNING)
        self._pending: asyncio.Handle | None = None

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
        ours = [node for node in graph.all_node_ids() if graph.get_node(node)["class_type"] in self._node_types]
        if not ours:
            return
        safety.begin_prompt()
        add_progress_handler(_NodeWatch(graph))
        logging.getLogger().addHandler(self._log_watch)
        for node in ours:
            feedback.show(node, feedback.notices())

    def on_prompt_end(self, prompt_id: str) -> None:
        if self._pending:
            self._pending.cancel()  # A prompt that fails before that pause must leave no marker behind.
        logging.getLogger().removeHandler(self._log_watch)
        safety.end_prompt()

    def should_cache(self, *_entry: Any) -> bool:
        return False

    async def on_lookup(self, *_entry: Any) -> None:
        """Never called, since `should_cache` declines."""

    async def on_store(self, *_entry: Any) -> None:
        """Never called, since `should_cache` declines."""
