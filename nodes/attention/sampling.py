"""Follows a patched model through its sampling runs, and keeps the node's status."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from keel_attention import safety

from ..host import bypass, host_sparse
from ..models.h3 import fast
from ..ui import feedback
from . import adapter, position, trial
from .meter import Meter
from .override import Override
from .policy import Policy

KEY = "keel"
_TRAINED = "trained sparse"
_SECONDS_BETWEEN_READINGS = 1.0  # A reading waits for the GPU, so it is taken only between the model's evaluations.
_SECONDS_BETWEEN_COUNTS = 5.0  # Within one evaluation, which can take minutes.
_SPARSE_CHECKPOINT = "This checkpoint names its own sparse attention. Where anything else runs, its layers are dense."


class _Run:
    def __init__(self, policy: Policy) -> None:
        self.meter = Meter()
        self.override = Override(policy, self.meter)
        self.next_reading = self.next_count = 0.0
        self.takeover: str | None = None
        self.compiled = self.bypassed = self.dropped_gate = False
        self.time_saved = ""


class Sampling:
    runs_begun = 0  # By any node.

    def __init__(self, policy: Policy, status: feedback.SamplingStatus) -> None:
        self._policy, self._status = policy, status
        self._run: _Run | None = None
        self._installed: Any = None  # The override as the model holds it.
        self._device = torch.device("cpu")

    def __deepcopy__(self, _memo: Any) -> "Sampling":
        """Some plugins copy a model deeply. Its override is a closure, which would stay with the original."""
        return self

    def attach(self, model: Any) -> None:
        """Take the place of an earlier node's."""
        model.set_model_optimized_attention(self)
        self._installed = model.model_options["transformer_options"][bypass.OVERRIDE]
        self._device = model.load_device
        position.number_blocks(model, self._policy.exact_blocks if self._policy.choice.quantises else frozenset())
        for kind, wrapper in ((WrappersMP.OUTER_SAMPLE, self._sample), (WrappersMP.APPLY_MODEL, self._evaluate)):
            model.remove_wrappers_with_key(kind, KEY)
            model.add_wrapper_with_key(kind, KEY, wrapper)
        model.remove_callbacks_with_key(CallbacksMP.ON_PRE_RUN, KEY)
        model.add_callback_with_key(CallbacksMP.ON_PRE_RUN, KEY, self._inspect)

    def _sample(self, sampler: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
        """Wraps every sampling run, so the node speaks even when it is cached."""
        Sampling.runs_begun += 1
        self._status.begin()
        run = self._run = _Run(self._policy)
        try:
            if self._policy.safe_mode and self._policy.choice.is_keel:
                feedback.wait_for_self_tests(self._device)
            output = sampler(*arguments, **options)
            self._read(run)
            return output
        except BaseException as error:
            self._status.note_ending(error)
            raise
        finally:
            self._run = None
            self._show(run)
            self._status.end()

    def _inspect(self, model: Any) -> None:
        """The model is loaded, with every node's patches. The record hears of any doubt now, in case the card goes."""
        if (run := self._run) is None:
            return
        run.compiled = bypass.is_compiled(model)
        override = model.model_options["transformer_options"].get(bypass.OVERRIDE)
        run.takeover = bypass.takeover(model, override is self._installed or host_sparse.is_nodes(override))
        if run.takeover:
            safety.note_unobserved(run.takeover)
            self._status.note("takeover", f"Keel sees only the calls that are passed on to it: {run.takeover}.")
        if run.compiled:
            safety.note_unobserved("the model is compiled, and code compiled earlier may hold other attention")
        if methods := host_sparse.named_methods(model.model):
            safety.note_unobserved("the checkpoint names comfy-kitchen's attention, also for layers that nodes miss")
        keep = trained_sparse_keep(model)
        if sparse_checkpoint := any(map(host_sparse.is_sparse, methods)) and not keep:
            self._status.note("checkpoint", _SPARSE_CHECKPOINT)
        policy = replace(self._policy, sparse_node=host_sparse.has_node(model), sparse_checkpoint=sparse_checkpoint)
        policy = replace(policy, trained_sparse_keep=keep)
        if policy.sparse_tolerance and (sampling := getattr(model.model, "model_sampling", None)):
            policy = replace(policy, scene_sigma=float(sampling.percent_to_sigma(policy.dense_first_steps)))
        if not policy.sparse_node and fast.gated_layers(model.model):
            self._status.announce(_TRAINED, fast.description(keep) if keep else fast.GATE_DROPPED)
        run.override.policy = policy

    def _evaluate(
        self,
        model: Any,
        /,
        x: torch.Tensor,
        t: torch.Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conditions: Any,
    ) -> Any:
        """Wraps `apply_model`, under its names, since another wrapper may pass any argument by name."""
        options = transformer_options or {}
        if trial.KEY in options:
            return model(x, t, c_concat, c_crossattn, control, options, **conditions)
        if run := self._run:
            options = self._before_evaluation(run, model.class_obj, x, options)
        policy = run.override.policy if run else self._policy
        with self._policy.observe(options, conditions) as options, ExitStack() as stack:
            if policy.trained_sparse_keep:
                options = stack.enter_context(fast.gates_in_reach(model.class_obj, options))
            output = model(x, t, c_concat, c_crossattn, control, options, **conditions)
        if run and not run.override.tally.calls and not run.bypassed:  # Caches never skip the first evaluation.
            run.bypassed = True
            self._status.note("takeover", "")
            bypass.report(run.takeover or bypass.cause_of_silence(run.compiled))
        if run and policy.trained_sparse_keep and not (run.override.tally.has_masked or run.dropped_gate):
            run.dropped_gate = True
            self._status.announce(_TRAINED, fast.GATE_DROPPED)
        return output

    def _before_evaluation(self, run: _Run, model: Any, x: torch.Tensor, options: dict[str, Any]) -> dict[str, Any]:
        policy, tally = run.override.policy, run.override.tally
        run.meter.start()
        if tally.calls and time.monotonic() >= run.next_reading:
            self._read(run)
            self._show(run)
        if not policy.sparse_node:
            return options
        if policy.holds_back_int8(adapter.gpu_of(x)):
            dropped = ", without the trained gate" if fast.gated_layers(model) else ""
            self._status.note(
                "host sparse", f"Safe mode held back {host_sparse.NODE}, so its calls ran dense{dropped}."
            )
            return host_sparse.without_node(options, self._installed)
        return host_sparse.with_node_noted(options, model, tally)

    # A compiled model calls this eagerly, because Cancel, safe mode and the recorder must see every call.
    @torch.compiler.disable
    def __call__(self, *arguments: Any, **options: Any) -> torch.Tensor:
        if (run := self._run) is None:
            return Override(self._policy)(*arguments, **options)
        output = run.override(*arguments, **options)
        if (now := time.monotonic()) >= run.next_count:
            run.next_count = now + _SECONDS_BETWEEN_COUNTS
            self._show(run)
        return output

    container_function = __call__

    def _show(self, run: _Run) -> None:
        self._status.note(feedback.RESULT, "\n\n".join(run.override.tally.lines(run.time_saved)))
        self._status.show()

    def _read(self, run: _Run) -> None:
        policy, tally = run.override.policy, run.override.tally
        if not tally.calls and not run.bypassed:
            safety.note_unobserved("a sampler ran without evaluating the model through ComfyUI")
            self._status.note("takeover", "No attention call reached Keel in this run.")
        if policy.choice.quantises and tally.calls and policy.exact_blocks and not run.override.met_exact_block:
            self._status.warn("exact_blocks has no effect: this model has no such blocks, or does not number them.")
        if sparsity := tally.sparsity():
            figures = "The sparse calls had a mean density of {:.0%} and error of {:.1%} (tolerance {:.1%})."
            self._status.note("sparse", figures.format(*sparsity, policy.sparse_tolerance))
        run.time_saved, measured = run.meter.read()
        self._status.note("meter", " ".join([measured, *tally.kernels()]).strip())
        run.next_reading = time.monotonic() + _SECONDS_BETWEEN_READINGS


def trained_sparse_keep(model: Any) -> float:
    """The share of tiles with which Keel runs a model patcher's trained sparse attention, or 0 if it does not."""
    policy = policy_of(model)
    if policy is None or host_sparse.has_node(model) or comfy.model_management.in_training:
        return 0.0
    return policy.trained_sparse_keep


def policy_of(model: Any) -> Policy | None:
    """That of the last attention node in a model patcher's chain."""
    return next((wrapper.__self__._policy for wrapper in model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)), None)
