"""Runs each attention call as a policy decides, and learns from the call what came of it."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

import keel_attention
from keel_attention.safety import gate

from . import choices
from .adapter import Call, Operands
from .meter import Meter
from .policy import Policy
from .position import running_block
from .tally import Tally


class Override:
    """An attention function in ComfyUI's convention. It takes q, k and v as tensors or as containers."""

    def __init__(self, policy: Policy, meter: Meter | None = None) -> None:
        self.policy, self.tally, self._meter = policy, Tally(), meter
        self.met_exact_block = False

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        call = Call(*arguments, **options)
        decision = self.policy.decide(call)
        self.met_exact_block |= running_block(call.transformer_options) in self.policy.exact_blocks
        finish = self._meter and self._meter.measure(call, decision)
        if decision.host_function:
            kernel = decision.backend if self.policy.choice.quantises else None
            gate.note_call(call.gpu, decision.backend, kernel, call.shape, 0, None)
            output = call.pass_to(decision.host_function)
            self.tally.add(call.shape, decision.backend)
            if finish:
                finish(None)
            return output
        operands = call.take_operands()
        with nullcontext() if self.policy.safe_mode else gate.unguarded(), keel_attention.audit() as audited:
            if decision.trained:
                output = decision.trained.attend(
                    *operands[:3],
                    self.policy.trained_sparse_keep,
                    lambda q, k, v, live, kept: Operands(q, k, v, live, operands.scale).attend(decision.backend, kept),
                )
                self.tally.add_masked(audited, decision.reason)
            else:
                output = operands.attend(decision.backend, decision.sparse)
                self.tally.add_audited(audited[-1], decision.sparse is not None, decision.reason)
        if finish:  # Samples are judged by dense attention, which is not what a trained pattern should give.
            finish(None if decision.trained or audited[-1].backend == "pytorch" else (operands, output))
        return call.in_requested_layout(output)

    container_function = __call__


def keel_auto(*arguments: Any, **options: Any) -> Tensor:
    """For ComfyUI's registry."""
    return Override(Policy(choices.AUTO))(*arguments, **options)
