PROGRESS_BAR_HOOK = None


def unpack_latents(packed, shapes):
    if len(shapes) == 1:
        return [packed]
    streams = packed.split([shape[1:].numel() for shape in shapes], -1)
    return [stream.reshape(-1, *shape[1:]) for stream, shape in zip(streams, shapes, strict=True)]


class ProgressBar:
    def __init__(self, total):
        self._hook = PROGRESS_BAR_HOOK

    def update_absolute(self, value, total):
        if self._hook:
            self._hook(value, total, None, node_id=None)
