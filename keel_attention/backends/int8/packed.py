"""A call in two halves: pack K and V once, and attend to them with any number of queries."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ... import native
from ...call import arguments, dispatch, forms
from ...call.layouts import describe
from ...call.options import Options, checked_options
from ...call.route import Obstacles, make_route
from ...errors import Unsupported
from .plan import Held, Plan


@dataclass(frozen=True, slots=True, eq=False)
class PackedKV:
    """K and V as the kernels read them, at about a byte an element for each query head. It holds neither."""

    _bytes: Tensor = field(repr=False)
    # Of k's and the mask's shape and dtype, with next to no memory.
    _keys: Tensor = field(repr=False)
    _mask: Tensor | None = field(repr=False)
    _heads: int
    _options: Options

    @property
    def nbytes(self) -> int:
        return self._bytes.nbytes

    def attend(
        self, q: Tensor, *, scale: float | None = None, return_lse: bool = False, out: Tensor | None = None
    ) -> Any:
        """As `attention`, for a `q` that differs from the one given to `pack` only in its rows.

        `scale` is by default the one given to `pack`.
        """
        _check_form(q, self._keys, self._keys, None)
        if q.shape[1] != self._heads:
            raise ValueError(f"q must have the {self._heads} heads that were given to pack, not {q.shape[1]}")
        options = self._options._replace(scale=self._options.scale if scale is None else scale, return_lse=return_lse)
        out, lse = dispatch.run(q, self._keys, self._keys, self._mask, out, options, None, self._bytes)
        return out if lse is None else (out, lse)


def pack(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    backend: str = "int8",
    kernel: str | None = None,
) -> PackedKV:
    """Quantises `k` and `v`, under a key mask if there is one. Raises `errors.Unsupported` as "int8" does.

    `q` is only sampled, so any typical queries will do. `attend` takes any scale, and is most accurate at this one.
    """
    if backend not in ("int8", "precise"):
        raise ValueError(f"backend must be 'int8' or 'precise' for pack, not {backend!r}")
    _check_form(q, k, v, attn_mask)
    mask = arguments.checked(q, k, v, attn_mask)
    options = checked_options(Options(scale=scale, backend=backend, kernel=kernel), None)
    if mask is not None and mask.shape[2] > 1:
        raise ValueError("attn_mask must be the same for all the queries that use a key, to be packed with it")
    if q.numel() == 0 or k.numel() == 0:
        raise Unsupported("empty tensors cannot be packed")
    parts, packed_scale = native.load().Part, options.scale_for(q.shape[3]) or 1e-9  # Others are multiples of it.
    packing = options._replace(part=Held(parts.PACK, packed_scale))
    route = make_route(describe(q, k, v, mask, packing, None), Obstacles())
    assert isinstance(route.plan, Plan)
    packed = route.plan.no_bytes.new_empty(route.plan.scratch_bytes)
    dispatch.run(q, k, v, mask, None, packing, None, packed)
    mask = None if mask is None else mask.new_empty(*mask.shape[:3], 1)
    return PackedKV(packed, _shape_of(k), mask, q.shape[1], options._replace(part=Held(parts.ATTEND, packed_scale)))


def _check_form(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    if not forms.is_standard(q, k, v, mask):
        raise ValueError(
            "packing takes [batch, heads, rows, dim] tensors of one batch, that autocast leaves as they are, and a "
            f"mask that is the same for heads that share keys, but q is {list(q.shape)} and k is {list(k.shape)}"
        )


def _shape_of(tensor: Tensor) -> Tensor:
    return tensor.new_empty(1).expand(tensor.shape)
