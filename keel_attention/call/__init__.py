"""One attention call, from its arguments to the backend that runs it."""
