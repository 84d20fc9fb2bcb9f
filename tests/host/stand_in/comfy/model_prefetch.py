"""The model compiler, which is off on a CPU. A test puts a plan here to play one that is on."""

MALLOC_GRAPHS = {}


def malloc_graph_enabled(_device):
    return False


def cleanup_prefetch_queues():
    MALLOC_GRAPHS.clear()
