"""What the user sees while a prompt runs: text on a node, and progress bars."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import torch
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

from keel_attention import errors, native, safety
from keel_attention.diagnostics import report

from ..host import graphs
from . import status_text

ENDING, RESULT = "ending", "result"  # The topics that lead the text.
SAMPLING = "Sampling..."
SAFE_MODE_OFF = "safe_mode is off: the chosen backend runs even if it failed its self-test or crashed this card before."
_RECALLED = "Nothing was sampled this time. From the last run of the same samplers:"
_IDLE = "Nothing was sampled with this node's settings: the sampler was cached, not reached, or used another node's."


def progress_bar() -> Callable[[float, float], None]:
    """A `progress(done, total)` for the running node, which raises on Cancel."""
    bar = comfy.utils.ProgressBar(1)

    def progress(done: float, total: float) -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(done, total)

    return progress


def wait_for_self_tests(device: torch.device) -> None:
    if device.type == "cuda":
        safety.wait_for_self_tests(device.index or 0, progress_bar())  # A plugin's loader may say just "cuda".


def repair_advice() -> str | None:
    """What to do about a missing or damaged native module, if that is the case."""
    try:
        native.load()
    except errors.NativeUnavailable as error:
        return f"PyTorch attention runs in place of Keel's kernels. {error}"
    return None


def notices(safe_mode: bool = True) -> list[str]:
    """On the cards and the install. Only a node whose `safe_mode` is off hears what ran in spite of it."""
    advice = repair_advice()
    return [advice] if advice else report.notices(forced=not safe_mode)


class _Sampler(NamedTuple):
    """A node that sampled with the model, and the text on its last run."""

    node: dict[str, Any]  # As the prompt has it.
    runs: int
    lines: list[str]


class SamplingStatus:
    """The text on an attention node, which covers each sampler of a prompt."""

    def __init__(self, node_id: str | None, safe_mode: bool = True) -> None:
        self._node_id, self._safe_mode = node_id, safe_mode
        self._warnings: list[str] = []
        self._notes: dict[str, str] = {}
        self._graph: Any = None  # Of the last prompt that sampled.
        self._samplers: dict[str, _Sampler] = {}  # By id. The last is the latest.
        _statuses[node_id] = self

    def note(self, topic: str, text: str) -> None:
        """Set this sampling run's line on a topic. The next run starts without it."""
        self._notes[topic] = text

    def note_ending(self, error: BaseException) -> None:
        cancelled = isinstance(error, comfy.model_management.InterruptProcessingException)
        self.note(ENDING, "Sampling was cancelled." if cancelled else "Sampling ended in an error.")

    def announce(self, topic: str, text: str) -> None:
        """A note that the user should see now, and not only when the run ends."""
        self.note(topic, text)
        logging.getLogger("keel").warning("Keel: %s", text)
        self.show()

    def warn(self, text: str) -> None:
        """Add a line that holds for every run of this model, and log it once."""
        if text not in self._warnings:
            self._warnings.append(text)
            logging.getLogger("keel").warning("Keel: %s", text)

    def begin(self) -> None:
        graph, context = get_progress_state().dynprompt, get_executing_context()
        sampler_id = context.node_id if context and graph.has_node(context.node_id) else ""
        node = graph.get_node(sampler_id) if sampler_id else {}
        if graph is not self._graph or not sampler_id or "" in self._samplers:
            self._graph, self._samplers = graph, {}
        earlier = self._samplers.pop(sampler_id, None)
        self._samplers[sampler_id] = _Sampler(node, earlier.runs + 1 if earlier else 1, [])
        self._notes = dict.fromkeys((ENDING, RESULT), "")
        self.show()

    def show(self) -> None:
        status_text.show(self._node_id, [SAMPLING, *self._paragraphs()])

    def end(self) -> None:
        status_text.show(self._node_id, self._paragraphs())
        if lines := [*self._of_this_run(), *notices(self._safe_mode)]:
            logging.getLogger("keel").info("Keel: %s", "\n\n".join(lines).replace("\n\n", "\n").replace("\n", "\n  "))

    def _of_this_run(self) -> list[str]:
        return list(filter(None, list(self._notes.values())))

    def _paragraphs(self) -> list[str]:
        paragraphs = []
        for index, (sampler_id, (node, runs, lines)) in enumerate(samplers := list(self._samplers.items()), 1):
            if index == len(samplers):
                lines[:] = self._of_this_run()
            if len(samplers) > 1 or runs > 1:
                paragraphs.append(f"{node['class_type']} #{sampler_id}{f', last of {runs} runs' if runs > 1 else ''}:")
            paragraphs += lines
        return [*paragraphs, *notices(self._safe_mode), *self._warnings]

    def recall(self, graph: Any) -> list[str]:
        """The last text, if the same samplers have this node's model in this prompt, and so were cached."""
        nodes = {node_id: graph.get_node(node_id) for node_id in graph.all_node_ids()}
        same = all(
            nodes.get(sampler_id, {}).get("inputs") == sampler.node.get("inputs", ())
            and self._node_id in graphs.model_sources(nodes[sampler_id], nodes.get)
            for sampler_id, sampler in self._samplers.items()
        )
        return [_RECALLED, *self._paragraphs()] if self._samplers and same else []

    def sampled_in(self, graph: Any) -> bool:
        return graph is self._graph


_statuses: dict[str | None, SamplingStatus] = {}  # The latest, by node.


def show_if_idle(node_id: str, graph: Any, explain: bool) -> None:
    """At a prompt's end, for an attention node. If it has no earlier text to show, it may `explain` its silence."""
    status = _statuses.get(node_id)
    if status and status.sampled_in(graph):
        return
    if recalled := status and status.recall(graph):
        status_text.show(node_id, recalled)
    elif explain:
        status_text.show(node_id, [_IDLE, *notices()])
