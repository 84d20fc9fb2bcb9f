import threading

import torch

_cancel = threading.Event()
in_training = False


class InterruptProcessingException(BaseException):
    pass


def interrupt_current_processing(value=True):
    (_cancel.set if value else _cancel.clear)()


def throw_exception_if_processing_interrupted():
    if _cancel.is_set():
        _cancel.clear()
        raise InterruptProcessingException


def get_torch_device():
    return torch.device("cpu")


def get_all_torch_devices():
    return [get_torch_device()]


def unload_all_models():
    """The stand-in loads none."""


def get_total_memory(_device):
    return 64 << 30


def get_free_memory(_device):
    return 64 << 30


def loaded_models():
    return []


def extra_reserved_memory():
    return 400 << 20


def cast_to(tensor, dtype=None, device=None):
    return tensor.to(device, dtype)


def pin_memory(tensor):
    return torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 1) == 0


def unpin_memory(tensor):
    return torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr()) == 0


def soft_empty_cache():
    pass
