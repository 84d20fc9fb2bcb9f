"""Extra evaluations of a model, which leave no trace on the render that they interrupt."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import comfy.model_management
import comfy.model_prefetch
import torch
from comfy.cli_args import args as host_flags
from comfy.patcher_extension import WrappersMP, copy_nested_dicts
from torch import Tensor

from keel_attention import errors

from ..attention import meter
from ..attention.policy import Policy
from ..attention.sample import Stopwatch
from ..attention.tally import Tally
from ..attention.trial import trial
from ..host import compiler
from ..models.layout import Options
from ..streaming import rescue
from ..streaming.budget import gigabytes
from ..streaming.calls import swapped

STEP_CACHE = "easycache"
_SCRATCH_BYTES = 256 << 20  # What one setting's attention may take beyond another's.


class Skipped(Exception):
    """The message says why."""


class _WarmedUp(BaseException):
    pass


def _end_warm_up(*_arguments: Any) -> NoReturn:
    raise _WarmedUp


class Outcome(NamedTuple):
    prediction: Tensor  # In system memory.
    seconds: float
    tally: Tally


class Evaluation(NamedTuple):
    """A call of `apply_model`."""

    model: Callable[..., Tensor]
    x: Tensor
    t: Tensor
    c_concat: Any
    c_crossattn: Any
    control: Any
    options: Options
    conditions: dict[str, Any]

    def __call__(self) -> Tensor:
        control = self.control and copy_nested_dicts(self.control)  # A UNet takes the residuals out of their lists.
        return self.model(self.x, self.t, self.c_concat, self.c_crossattn, control, self.options, **self.conditions)

    def under(self, policy: Policy, warm_up: bool = False) -> tuple[Tensor, Tally]:
        """A warm-up ends at the second block."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        options = copy_nested_dicts(self.options)
        options.get("wrappers", {}).get(WrappersMP.DIFFUSION_MODEL, {}).pop(STEP_CACHE, None)
        with _same_chance(self.x.device), trial(policy, options, self.conditions) as (options, tally):
            if warm_up:
                options["patches_replace"]["dit"]["double_block", 1] = _end_warm_up
            return self._replace(options=options)(), tally


@contextmanager
def _same_chance(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []), ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        yield


def _settle(device: torch.device) -> None:
    """As ComfyUI does after each node: unpins the weights that were fetched ahead, and drops the compiler's plan."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    comfy.model_prefetch.cleanup_prefetch_queues()


@contextmanager
def interlude(patcher: Any) -> Iterator[None]:
    """Encloses extra evaluations, between two of the render's.

    A plan of the model compiler would take in each setting's allocations, and survives no refused one. So they run
    without the compiler, in the memory of the render's plan, and the render's next evaluation records that afresh.
    """
    device, planned = patcher.load_device, compiler.planned_bytes()
    _settle(device)
    try:
        if planned and (need := planned + _SCRATCH_BYTES) > (free := patcher.get_free_memory(device)):
            raise Skipped(f"an extra step needs about {gigabytes(need)} of the card, and {gigabytes(free)} is free")
        with meter.left_out(), swapped(host_flags, disable_comfy_compiler=True):
            yield
    finally:
        comfy.model_management.soft_empty_cache()


def _timed(evaluation: Evaluation, policy: Policy) -> Outcome:
    with suppress(_WarmedUp):
        evaluation.under(policy, warm_up=True)
    _settle(evaluation.x.device)
    stopwatch = Stopwatch(evaluation.x.device)
    prediction, tally = evaluation.under(policy)
    stopwatch.stop()
    if not tally.calls:
        raise Skipped("no attention call reached Keel")
    if not (prediction := prediction.float().cpu()).isfinite().all():
        raise Skipped("its prediction is not finite")
    return Outcome(prediction, stopwatch.seconds(), tally)


def run(evaluation: Evaluation, policy: Policy, network: torch.nn.Module) -> Outcome:
    """Within an `interlude`. Any failure that the render can outlive is a `Skipped`."""
    try:
        return _timed(evaluation, policy)
    except (Skipped, errors.DeviceFault):
        raise
    except Exception as error:
        if compiler.is_planning():
            raise
        no_room = errors.may_retry(error) or rescue.is_lack_of_memory(error)
        cause = "it does not fit in the card's memory" if no_room else f"it raised {error!r:.200}"
    _settle(evaluation.x.device)
    comfy.model_management.soft_empty_cache()
    for layer in network.modules():  # Dynamic VRAM counts a weight as loaded before it has merged the LoRAs into it.
        if hasattr(layer, "_v_signature"):
            vars(layer)["_v_signature"] = None
    raise Skipped(cause)
