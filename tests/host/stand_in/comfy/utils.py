PROGRESS_BAR_HOOK = None


class ProgressBar:
    def __init__(self, total):
        self._hook = PROGRESS_BAR_HOOK

    def update_absolute(self, value, total):
        if self._hook:
            self._hook(value, total, None, node_id=None)
