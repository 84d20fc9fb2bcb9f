from contextlib import contextmanager
from types import SimpleNamespace

_running = [None]


def get_executing_context():
    return _running[-1]


@contextmanager
def CurrentNodeContext(prompt_id, node_id):
    _running.append(SimpleNamespace(prompt_id=prompt_id, node_id=node_id))
    try:
        yield
    finally:
        _running.pop()
