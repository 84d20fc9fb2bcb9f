"""System memory in which attention's first results wait for the output projection."""

from collections.abc import Iterator

import comfy.model_management
import torch
from torch import Tensor


class Parking:
    """For one device. Copies run beside the computation, on a stream of their own.

    The buffers serve every block of a sampling run, as pinning one takes longer than filling it.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}
        self._stream: torch.cuda.Stream | None = None
        self._in_transit: list[Tensor] = []  # The allocator knows only of the main stream, so these are kept alive.

    def park(self, place: int, tensor: Tensor) -> Tensor:
        """A copy in system memory, to be read by `chunks`. The tensor's own memory is free after `settle`."""
        if place in self._buffers and len(self._buffers[place]) < tensor.nbytes:
            self._release(place)
        if place not in self._buffers:
            self._buffers[place] = torch.empty(tensor.nbytes, dtype=torch.uint8)
            if tensor.is_cuda:
                comfy.model_management.pin_memory(self._buffers[place])  # If the host refuses, the copies are slower.
        if tensor.is_cuda and self._stream is None:
            self._stream = torch.cuda.Stream(tensor.device)
        return self._copy(self._buffers[place][: tensor.nbytes].view(tensor.dtype).view(tensor.shape), tensor)

    def settle(self) -> None:
        """Make the computation wait for the copies so far."""
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
        self._in_transit.clear()

    def chunks(self, parked: list[Tensor], chunks: list[slice], like: Tensor) -> Iterator[list[Tensor]]:
        """Each chunk of rows of the parked tensors, on the device. The next is fetched while one is used."""

        def fetch(rows: slice) -> list[Tensor]:
            return [self._copy(like.new_empty(tensor[rows].shape), tensor[rows]) for tensor in parked]

        coming = fetch(chunks[0])
        for following in [*chunks[1:], None]:
            self.settle()
            arrived, coming = coming, fetch(following) if following else []
            yield arrived

    def close(self) -> None:
        """Frees nothing of the card's, which after an error may be the model compiler's."""
        for place in list(self._buffers):
            self._release(place)

    def _copy(self, target: Tensor, source: Tensor) -> Tensor:
        self._in_transit += (target, source)
        if self._stream is None:
            return target.copy_(source)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            return target.copy_(source, non_blocking=True)

    def _release(self, place: int) -> None:
        buffer = self._buffers.pop(place)
        if self._stream is not None:
            self._stream.synchronize()
            if buffer.is_pinned():
                comfy.model_management.unpin_memory(buffer)
