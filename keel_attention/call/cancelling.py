"""Keeps a long call cancellable: it runs in pieces, and the host stays at most two pieces ahead of the GPU."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch

_IN_FLIGHT = 2
_check: ContextVar[Callable[[], object] | None] = ContextVar("keel_cancel_check", default=None)
Piece = TypeVar("Piece")


@contextmanager
def cancellable(check: Callable[[], object]) -> Iterator[None]:
    """Calls `check` between the pieces of long attention calls on this thread. It cancels by raising."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def paced(pieces: Iterable[Piece], device: torch.device, together: int = 1) -> Iterator[Piece]:
    """Yields each piece when it may be launched, counting every `together` of them as one.

    Under graph capture that is at once, and nothing is checked.
    """
    on_gpu = device.type == "cuda"
    if on_gpu:
        with torch.cuda.device(device):
            capturing = torch.cuda.is_current_stream_capturing()
        if capturing:
            yield from pieces
            return
    check = _check.get()
    launched: deque[torch.cuda.Event] = deque()
    for index, piece in enumerate(pieces):
        due = index > 0 and index % together == 0
        if due and on_gpu:
            launched.append(torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True)))
            if len(launched) == _IN_FLIGHT:
                launched.popleft().synchronize()
        if due and check:
            check()
        yield piece
