"""Each form of running out of memory, with retries and without."""

import itertools
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from judge import assert_attends, noise
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from keel_attention import attention
from keel_attention.errors import forbid_retries_while, is_out_of_memory, may_retry


def cuda_error(message, code):
    error = torch.AcceleratorError(message)
    error.error_code = code
    return error


FORMS = {
    "allocator": lambda: torch.OutOfMemoryError("no room"),
    "code": lambda: cuda_error("CUDA error", 2),
    "words": lambda: torch.AcceleratorError("CUDA error: Out of memory"),
}


class Refusing(TorchDispatchMode):
    """Raises `error` at the allocation numbered `when`, and notes which of the earlier ones were then alive."""

    def __init__(self, when, error):
        super().__init__()
        self.when, self.error, self.made, self.alive = when, error, [], None

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        allocates = any(str(x.type) == "Tensor" and x.alias_info is None for x in operator._schema.returns)
        if allocates and self.alive is None and len(self.made) >= self.when:
            self.alive = [(name, memory) for name, memory in self.made if memory() is not None]
            raise self.error
        result = operator(*arguments, **(options or {}))
        if allocates:
            tensors = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.numel()]
            self.made += [(str(operator), weakref.ref(x.untyped_storage())) for x in tensors]
        return result


@contextmanager
def no_retries():
    with mock.patch("keel_attention.errors._vetoes", []):
        forbid_retries_while(lambda: True)
        yield


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.oldest_torch
def test_each_form_may_be_retried_unless_the_host_forbids_it(form):
    assert may_retry(form())
    with no_retries():
        assert is_out_of_memory(form()) and not may_retry(form())
    assert may_retry(form())


@pytest.mark.parametrize("error", [cuda_error("CUDA error: illegal address", 700), RuntimeError("out of memory")])
def test_other_errors_are_not_a_lack_of_memory(error):
    assert not is_out_of_memory(error) and not may_retry(error)
    q, k, v = noise(queries=8, keys=8)
    with Refusing(0, error), pytest.raises(RuntimeError) as caught:
        attention(q, k, v, backend="pytorch")
    assert caught.value is error


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize(("backend", "when"), [("int8", 1), ("pytorch", 0)], ids=["scratch", "pytorch"])
def test_a_call_survives_each_form(form, backend, when):
    q, k, v = noise(heads=4, queries=40, keys=200)
    attention(q, k, v, backend=backend)
    with Refusing(when, form()) as allocator:
        out = attention(q, k, v, backend=backend)
    assert allocator.alive is not None
    assert_attends(out, q, k, v)


CALLS = {
    "int8": lambda: {"backend": "int8"},
    "whole": lambda: {},
    "key bias": lambda: {"attn_mask": torch.randn(1, 4, 1, 48)},
    "key mask": lambda: {"attn_mask": torch.rand(48) < 0.8},
    "float16 bias": lambda: {"attn_mask": torch.randn(32, 48).half(), "scale": -0.1},
    "log-sum-exp": lambda: {"attn_mask": torch.randn(32, 48), "return_lse": True},
    "float16 key bias": lambda: {"attn_mask": torch.randn(48).half()},
    "causal pieces": lambda: {"attn_mask": torch.rand(48) < 0.8, "is_causal": True, "scratch_limit": 40_000},
}


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("options", CALLS.values(), ids=CALLS)
def test_without_retries_the_first_error_comes_through_and_nothing_is_freed(options, strided):
    q, k, v = noise(heads=4, key_heads=2, queries=32, keys=48)
    v, options = v.mT.contiguous().mT if strided else v, {"backend": "pytorch"} | options()
    attention(q, k, v, **options)
    freed = set()
    for when in itertools.count():
        allocator = Refusing(when, torch.OutOfMemoryError("no room"))
        try:
            with no_retries(), allocator:
                attention(q, k, v, **options)
        except torch.OutOfMemoryError as error:
            assert error is allocator.error
            freed |= {name for name, memory in allocator.alive if memory() is None}
        else:
            assert when > 0 and allocator.alive is None
            break
    assert freed <= {"aten.scalar_tensor.default"}, "but for what PyTorch holds inside one of its own operators"
