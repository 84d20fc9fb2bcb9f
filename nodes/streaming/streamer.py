"""Stands in for the forwards of a model's parts during one sampling run, and tells its plan what is left whole."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn import Module

from ..host import compiler
from . import patches, trial, twin
from .calls import Call, swapped
from .parking import Parking
from .part import Part, Stream, find
from .plan import Plan
from .rows import RowsUpTo

_TOO_FEW_ROWS = 4


def _is_tiny(part: Part, call: Call) -> bool:
    try:
        return part.rows_of(call) <= _TOO_FEW_ROWS
    except (AttributeError, LookupError, TypeError):  # Arguments that Keel does not know will fail the trial.
        return False


class Streamer:
    def __init__(self, plan: Plan, keel_attention: bool) -> None:
        self._plan, self._family, self._keel_attention = plan, plan.render.family, keel_attention
        self._parking: dict[Module, Parking] = defaultdict(Parking)  # Each GPU has its own network.
        self._structure = functools.cache(twin.structure)
        self._verdicts: dict[Any, str | None] = {}  # Of trials. Code and settings can change between runs.
        self._reached: set[str] = set()
        self._rehearsing, self._evaluated = False, False

    def close(self) -> None:
        for parking in self._parking.values():
            parking.close()

    def rehearse(self, network: Module, options: dict[str, Any]) -> None:
        """Runs a twin of the network on a tiny input, so that the plan is known before any weight is loaded."""
        random, self._rehearsing = twin.seeded(), True
        try:
            small = twin.twin_of(network, random)
            options = trial.plain_options(options) | {"sample_sigmas": torch.tensor([0.5, 0.0])}
            with trial.sealed(small), self._evaluation(small, first=True):
                small(*self._family.example(small, random), transformer_options=options)
        except Exception as error:  # Code that Keel does not know may raise anything.
            logging.getLogger("keel").debug("The rehearsal of the model failed", exc_info=True)
            self._plan.doubt = f"a trial of this model raised {type(error).__name__}"
        self._rehearsing = False

    @torch.compiler.disable  # The pieces' layers change from call to call.
    def __call__(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """Wraps each evaluation. By now every other node's patches are in place, whichever came first in the graph."""
        if not self._family.includes(executor.class_obj):
            return executor(*args, **kwargs)
        if not self._evaluated:
            self._plan.whole.clear()  # What was foreseen gives way to what happens.
        with self._evaluation(executor.class_obj, first=not self._evaluated):
            output = executor(*args, **kwargs)
        self._evaluated = True
        return output

    @contextmanager
    def _evaluation(self, network: Module, first: bool) -> Iterator[None]:
        """Caches skip parts of later evaluations, but never of the first."""
        say = (lambda _text: None) if self._rehearsing else self._plan.say
        stream = Stream(self._keel_attention, say, self._admits_attention, self._parking[network])
        self._reached.clear()
        with self._standing_in(stream, self._family.parts, network):
            yield
        for part in self._family.parts if first else ():
            for missed in () if part.name in self._reached else (part, *part.inside()):
                self._plan.leave_whole(missed.name, "this model does not call it in the usual way")
        self._plan.publish()

    @contextmanager
    def _standing_in(self, stream: Stream, parts: Iterable[Part], owner: Module) -> Iterator[None]:
        with ExitStack() as stack:
            for part in parts:
                for module in filter(lambda module: hasattr(module, part.method), find(owner, part.path)):
                    forward, replaced = getattr(module, part.method), patches.is_replaced(module, part.method)
                    run = functools.partial(self._run, stream, part, module, forward, replaced)
                    stack.enter_context(swapped(module, **{part.method: run}))
            yield

    def _run(
        self,
        stream: Stream,
        part: Part,
        module: Module,
        forward: Callable[..., Any],
        replaced: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        self._reached.add(part.name)
        call = Call.of(module, part.method, forward, args, kwargs)
        if _is_tiny(part, call):
            return call()
        if self._admits(part, module, call, replaced):
            return part.run(stream, module, call)
        with self._standing_in(stream, part.inside(), module):
            return call()

    def _admits_attention(self, part: Part, module: Module, call: Call) -> bool:
        """Within a streamed block even the module's own hooks would see pieces."""
        if call.function is not module:
            self._plan.leave_whole(part.name, self._plan.BROUGHT)
            return False
        return self._admits(part, module, call, patches.is_replaced(module) or patches.is_hooked(module))

    def _admits(self, part: Part, module: Module, call: Call, replaced: bool) -> bool:
        reason: str | None = patches.PATCHED
        if not (replaced or patches.is_patched_within(part, module)):
            reason = self._verdict(part, module, call)
        if reason:
            self._plan.leave_whole(part.name, reason)
        return reason is None

    def _verdict(self, part: Part, module: Module, call: Call) -> str | None:
        key: Any = part.name
        if isinstance(part, RowsUpTo):  # The rest of its method needs every row, so only a tiny model can try it.
            if not self._rehearsing:
                return self._verdicts.get(key, "it could not be tried on this model")
        else:
            options = call.get(trial.OPTIONS) or {}
            given = frozenset(name for name, value in call.items() if value is not None)
            key = (key, self._structure(module), given, frozenset(options), frozenset(options.get("patches", ())))
        if key not in self._verdicts:
            with compiler.paused():
                self._verdicts[key] = trial.why_not(part, module, call, cut=not isinstance(part, RowsUpTo))
        return self._verdicts[key]
