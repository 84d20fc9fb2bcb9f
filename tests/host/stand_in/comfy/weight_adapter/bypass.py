import torch


class BypassForwardHook:
    """Each entry is an adapter, its strength, and the axis, start and size of its outputs, if they are not all."""

    def __init__(self, layer, adapter, multiplier=1.0, offset=None):
        self._layer, self.adapter, self.entries = layer, adapter, []
        self.add(adapter, multiplier, offset)

    def add(self, adapter, multiplier=1.0, offset=None):
        self.entries.append((adapter, multiplier, offset))

    def inject(self):
        self.original_forward, self._layer.forward = self._layer.forward, self._sum

    def _sum(self, x):
        out = self.original_forward(x)
        for adapter, _, offset in self.entries:
            _, start, size = offset or (0, 0, out.shape[-1])
            out = out + torch.nn.functional.pad(adapter.h(x, out), (start, out.shape[-1] - start - size))
        return out
