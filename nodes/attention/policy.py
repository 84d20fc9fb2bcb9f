"""Decides how each attention call runs, from the node's inputs, the step, the block and the model's layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from comfy.ldm.modules.attention import get_attention_function

import keel_attention
from keel_attention import safety

from ..host import host_sparse
from ..models.h3 import fast
from ..models.layout import Layout, Options
from .adapter import Call
from .choices import Choice
from .position import Steps, running_block


class Decision(NamedTuple):
    backend: str  # One of `keel_attention`, or else the name of `host_function`.
    sparse: Any = None
    host_function: Callable[..., Any] | None = None
    reason: str | None = None  # Why the call is not quantised, or not sparse, where others are.
    trained: fast.Layer | None = None  # The call's layer, if it runs the sparse attention that it was trained for.


@dataclass(frozen=True)
class Policy:
    choice: Choice
    safe_mode: bool = True
    layout: Layout = field(default_factory=Layout)
    exact_first_steps: float = 0.0
    exact_blocks: frozenset[int] = frozenset()
    sparse_tolerance: float = 0.0
    dense_first_steps: float = 0.0
    sparse_references: bool = False
    trained_sparse_keep: float = 0.0  # 0 unless the model has FastH3's gate, and Keel is to apply it.
    # What is known only once a sampler has loaded the model:
    scene_sigma: float = 0.0  # Where `dense_first_steps` of a whole schedule end. A later start finds the scene set.
    sparse_node: bool = False
    sparse_checkpoint: bool = False
    _steps: Steps = field(default_factory=Steps, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("exact_first_steps", "sparse_tolerance", "dense_first_steps", "trained_sparse_keep"):
            if not 0 <= (share := getattr(self, name)) <= 1:
                raise ValueError(f"{name} must be a share from 0 to 1 (0.05 is 5%), not {share}")

    def observe(self, options: Options, conditions: dict[str, Any]) -> AbstractContextManager[Options]:
        """Encloses one evaluation of the model. Only sparse calls need its layout."""
        return self.layout.observe(options, conditions) if self.sparse_tolerance else nullcontext(options)

    def decide(self, call: Call) -> Decision:
        """`keel_attention` has the last word on its own backends: it may still run a call dense, or on PyTorch."""
        choice = self.choice
        if not choice.quantises:
            return Decision(choice.backend, host_function=get_attention_function(choice.backend))
        if self.trained_sparse_keep:
            return self._as_trained(call)
        if reason := self._why_exact(call):
            return Decision("pytorch", reason=reason)
        layers_own = host_sparse.of_calling_layer() if self.sparse_checkpoint else None
        if choice.is_keel and not layers_own:
            return self._on_keel(call)
        if self.holds_back_int8(call.gpu):
            return Decision("pytorch", reason="safe mode keeps INT8 attention off this card")
        if layers_own:
            return Decision(host_sparse.CHECKPOINT, host_function=layers_own)
        return Decision(choice.label.removesuffix(" attention"), host_function=get_attention_function(choice.backend))

    def holds_back_int8(self, gpu: int | None) -> bool:
        """Whether safe mode keeps other libraries' INT8 kernels off a card. Keel's own obey it by themselves."""
        return self.safe_mode and gpu is not None and safety.safe_mode_reason(gpu) is not None

    def _why_exact(self, call: Call) -> str | None:
        ignores_flag = self.choice.is_keel and self.layout.low_precision_flag_is_for_sage
        if call.needs_float32 or (call.refuses_low_precision and not ignores_flag):
            return "the model asks for full precision"
        if self._steps.among_first(self.exact_first_steps, call.transformer_options):
            return "exact_first_steps covers their steps"
        if running_block(call.transformer_options) in self.exact_blocks:
            return "exact_blocks names their blocks"
        return None

    def _as_trained(self, call: Call) -> Decision:
        reason = self._why_exact(call) or (None if self.choice.can_be_sparse else "keel precise has no sparse kernel")
        backend = "pytorch" if reason else self.choice.backend
        layer = None if call.has_mask else fast.calling_layer(call.shape, call.transformer_options)
        return Decision(backend, reason=reason if layer else fast.OUT_OF_REACH, trained=layer)

    def _on_keel(self, call: Call) -> Decision:
        backend, shape, options = self.choice.backend, call.shape, call.transformer_options
        if not self.sparse_tolerance or shape.queries > shape.keys:  # Self-attention may leave out some queries.
            return Decision(backend)
        if call.has_query_mask:
            return Decision(backend, reason="sparse attention takes no mask for each query")
        if self.sparse_node or self.sparse_checkpoint:  # What that leaves dense is meant to be dense.
            return Decision(backend, reason="sparse_tolerance has no effect beside ComfyUI's own sparse attention")
        if self._steps.among_first(self.dense_first_steps, options, self.scene_sigma):
            return Decision(backend, reason="dense_first_steps covers their steps")
        if (exact_rows := self.layout.exact_rows(shape, options, self.sparse_references)) is None:
            return Decision(backend, reason="the model's layout does not say which of their rows are text or audio")
        return Decision(backend, keel_attention.Sparse(tolerance=self.sparse_tolerance, exact_rows=exact_rows))
