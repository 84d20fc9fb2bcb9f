"""The errors that are Keel's own. Bad arguments raise TypeError or ValueError."""


class Unsupported(RuntimeError):
    """The call is valid, but the backend that was asked for cannot take it. The message is the reason."""


class NativeUnavailable(Unsupported):
    """The native module is missing, damaged or stale. The message says how to repair it."""


class DeviceFault(RuntimeError):
    """CUDA cannot work again in this process, so neither a retry nor a fallback can help."""
