"""A call of the host's code as a value, and ways to stop that code at a module or to answer for one."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.nn import Module

from ..host import compiler

FIRST = ""  # Stands for the name of the first argument.
_SHAPE_AND_TYPE = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "is_cuda", "itemsize", "nbytes")),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
)


@functools.cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(function).parameters)[1:]


class Call(NamedTuple):
    """The arguments stay as they came, by position or by name, whether or not Keel knows them."""

    function: Callable[..., Any]
    names: tuple[str, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def of(cls, module: Module, method: str, function: Callable[..., Any], args: Any, kwargs: Any) -> "Call":
        return cls(function, _parameters(getattr(type(module), method)), args, kwargs)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def items(self) -> list[tuple[str, Any]]:
        """Arguments past the signature's names have none that a part knows."""
        names = [FIRST, *self.names[1:], *["*"] * len(self.args)]
        by_name = [(FIRST if name in self.names[:1] else name, value) for name, value in self.kwargs.items()]
        return [*zip(names, self.args, strict=False), *by_name]

    def get(self, name: str) -> Any:
        return self.args[0] if name == FIRST and self.args else dict(self.items()).get(name)

    def map(self, change: Callable[[str, Any], Any]) -> "Call":
        values: list[Any] = []
        for name, value in self.items():
            values.append(change(name, value))
        count = len(self.args)
        return self._replace(args=tuple(values[:count]), kwargs=dict(zip(self.kwargs, values[count:], strict=True)))

    def given(self, wanted: str, new: Any) -> "Call":
        return self.map(lambda name, value: new if name == wanted else value)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    """A like container, with each tensor changed. Dataclasses and other plain records count as containers."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(change, item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        changed = copy.copy(value)
        changed.update({key: map_tensors(change, item) for key, item in value.items()})
        return changed
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value))
    fields = getattr(type(value), "__slots__", ()) or (tuple(vars(value)) if is_record else ())
    record = copy.copy(value) if fields else value
    for name in fields:
        object.__setattr__(record, name, map_tensors(change, getattr(value, name)))
    return record


def tensors(container: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, container)
    return found


def with_tensors(container: Any, replacements: dict[int, Tensor]) -> Any:
    """The replacements go by their places in `tensors(container)`."""
    new = iter([replacements.get(place, old) for place, old in enumerate(tensors(container))])
    return map_tensors(lambda _: next(new), container)


class Hollow(Tensor):
    """A tensor that has a shape and a type, and no memory."""

    @classmethod
    def like(cls, sample: Tensor, shape: tuple[int, ...]) -> Any:
        return sample.new_empty(()).expand(shape).as_subclass(cls)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _SHAPE_AND_TYPE:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        return cls.apply(function, args, kwargs or {})

    @classmethod
    def apply(cls, function: Any, args: Any, kwargs: Any) -> Any:
        """Whatever is computed from it is hollow too, and takes no time."""
        hollow = next(tensor for tensor in tensors([args, kwargs]) if isinstance(tensor, cls))
        if function is Tensor.__getitem__ and args[0] is hollow and not tensors(args[1]):
            with torch._C.DisableTorchFunctionSubclass():
                return hollow[args[1]].as_subclass(cls)
        return hollow


@contextmanager
def swapped(owner: Any, **attributes: Any) -> Iterator[None]:
    """Clones of a model share its modules, so nothing of one run may stay on them."""
    earlier = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    vars(owner).update(attributes)
    try:
        with compiler.outliving_errors(attributes):
            yield
    finally:
        for name in attributes:
            vars(owner).pop(name, None)
        vars(owner).update(earlier)


def answering(module: Module, answer: Callable[..., Any]) -> AbstractContextManager[None]:
    """Calls of the module get `answer`'s result, and its hooks do not see them."""
    return swapped(module, forward=answer, _forward_hooks={}, _forward_pre_hooks={})


def remembering(module: Module) -> AbstractContextManager[None]:
    """Calls of the module get the first one's result."""
    forward = module.forward
    results: list[Any] = []

    def once(*args: Any, **kwargs: Any) -> Any:
        if not results:
            results.append(forward(*args, **kwargs))
        return results[0]

    return swapped(module, forward=once)


class _Reached(BaseException):
    pass


def until(module: Module, call: Call) -> Call | None:
    """Runs `call` up to its first call of `module`, and gives that one unmade. None if it ended without."""
    reached: list[Call] = []

    def stop(*args: Any, **kwargs: Any) -> NoReturn:
        reached.append(Call.of(module, "forward", module, args, kwargs))
        raise _Reached

    with suppress(_Reached), answering(module, stop):
        call()
    return reached.pop() if reached else None
