"""A call in two halves: pack K and V once, and attend to them with any number of queries."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from . import arguments, dispatch, forms, routing
from .arguments import Stage
from .call import describe
from .errors import Unsupported
from .int8 import Plan


@dataclass(frozen=True, slots=True, eq=False)
class PackedKV:
    """K and V as the kernels read them. It holds neither, and takes about half the memory of the two in 16 bits."""

    _bytes: Tensor = field(repr=False)
    # Of k's and the mask's shape and dtype, with next to no memory.
    _keys: Tensor = field(repr=False)
    _mask: Tensor | None = field(repr=False)
    _heads: int
    _backend: str
    _kernel: str | None

    @property
    def nbytes(self) -> int:
        return self._bytes.nbytes

    def attend(
        self, q: Tensor, *, scale: float | None = None, return_lse: bool = False, out: Tensor | None = None
    ) -> Any:
        """As `attention`, for a `q` that differs from the one given to `pack` only in its rows."""
        _check_form(q, self._keys, self._keys, None)
        given = (scale, False, return_lse, None, self._backend, self._kernel, False, None)
        _, options = arguments.checked(q, self._keys, self._keys, None, given)
        if q.shape[1] != self._heads:
            raise ValueError(f"q must have the {self._heads} heads that were given to pack, not {q.shape[1]}")
        if out is not None:
            arguments.check_out(out, q, self._keys, self._keys, None)
            arguments.check_out_memory(out, q, self._keys, self._keys, None)
        call = describe(q, self._keys, self._keys, self._mask, options._replace(stage=Stage.ATTEND))
        route = routing.make_route(call, routing.Obstacles())
        out, lse = dispatch.follow(route, q, self._keys, self._keys, self._mask, out, self._bytes)
        return out if lse is None else (out, lse)


def pack(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    backend: str = "int8",
    kernel: str | None = None,
) -> PackedKV:
    """Quantises `k` and `v`, under a key mask if there is one. Raises `errors.Unsupported` as "int8" does.

    `q` is only sampled, to balance the channels, so any typical queries will do.
    """
    if backend not in ("int8", "precise"):
        raise ValueError(f"backend must be 'int8' or 'precise' for pack, not {backend!r}")
    _check_form(q, k, v, attn_mask)
    mask, options = arguments.checked(q, k, v, attn_mask, (None, False, False, None, backend, kernel, False, None))
    if mask is not None and mask.shape[2] > 1:
        raise ValueError("attn_mask must be the same for all the queries that use a key, to be packed with it")
    if q.numel() == 0 or k.numel() == 0:
        raise Unsupported("empty tensors cannot be packed")
    call = describe(q, k, v, mask, options._replace(stage=Stage.PACK))
    route = routing.make_route(call, routing.Obstacles())
    assert isinstance(route.plan, Plan)
    packed = route.plan.no_bytes.new_empty(route.plan.scratch_bytes)
    dispatch.follow(route, q, k, v, mask, _shape_of(q), packed)
    return PackedKV(packed, _shape_of(k), None if mask is None else _shape_of(mask), q.shape[1], backend, kernel)


def _check_form(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    if not forms.is_standard(q, k, v, mask):
        raise ValueError(
            "packing takes [batch, heads, rows, dim] tensors of one batch, that autocast leaves as they are, and a "
            f"mask that is the same for heads that share keys, but q is {list(q.shape)} and k is {list(k.shape)}"
        )


def _shape_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(1).expand(tensor.shape)
