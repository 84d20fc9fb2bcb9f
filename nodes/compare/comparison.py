"""Follows a sampling run, tries each setting at some of its steps, and reports."""

import importlib
from dataclasses import replace
from typing import Any

import comfy.utils
import numpy as np
import torch
from comfy.patcher_extension import WrappersMP
from comfy_execution.progress import get_progress_state
from PIL import Image
from torch import Tensor

from .. import models
from ..attention import choices, position
from ..attention.policy import Policy
from ..attention.sampling import Sampling, policy_of
from ..ui import feedback, status_text
from . import distance, extra, obstacles, results
from .picture import Frames, draw_comparison
from .results import DENSE, EXACT, Measurement, Schedule

KEY = "keel_compare"
_MASK_POSITION = 3  # Among a sampler's arguments after `extra_args`.
_GUARDED_PYTORCH = choices.Choice("exact attention", "pytorch", is_keel=True)


def spread(count: int, first: int, steps: int) -> list[int]:
    """`count` steps from `first` to the last, evenly. One alone is the middle one."""
    last = steps - 1
    places = [index / (count - 1) for index in range(count)] if count > 1 else [0.5]
    return sorted({first + round(place * (last - first)) for place in places}) if steps else []


def _listed(steps: list[int]) -> str:
    return f"step{'s' * (len(steps) > 1)} {', '.join(str(step + 1) for step in steps)}"


def _inputs_of_attention_node(patcher: Any) -> Policy:
    """Or what its defaults would be."""
    policy = policy_of(patcher) or Policy(choices.AUTO, layout=models.layout_of(patcher), dense_first_steps=0.2)
    return policy if policy.choice.can_be_sparse else replace(policy, choice=choices.AUTO, safe_mode=True)


def _schedule(policy: Policy, patcher: Any, sigmas: list[float]) -> Schedule:
    scene_sigma = float(patcher.model.model_sampling.percent_to_sigma(policy.dense_first_steps))
    exact = position.first_steps(policy.exact_first_steps, sigmas)
    not_sparse = max(exact, position.first_steps(policy.dense_first_steps, sigmas, scene_sigma))
    return Schedule(exact, not_sparse - exact, len(sigmas) - 1 - not_sparse)


class Run:
    """Wraps each evaluation of one sampling run."""

    def __init__(
        self, node: "Comparison", patcher: Any, model_options: dict[str, Any], sigmas: list[float], mask: Tensor | None
    ) -> None:
        self._status, self._patcher, self._model_options, self._mask = node.status, patcher, model_options, mask
        policy = _inputs_of_attention_node(patcher)
        self._schedule = schedule = _schedule(policy, patcher, sigmas)
        self._dense = dense = replace(policy, sparse_tolerance=0.0, exact_first_steps=0.0, dense_first_steps=0.0)
        self._settings = {EXACT: replace(dense, choice=_GUARDED_PYTORCH), DENSE: dense}
        self._settings |= {f"Sparse {each:g}": replace(dense, sparse_tolerance=each) for each in node.tolerances}
        self._planned = spread(node.steps, schedule.exact + schedule.dense if schedule.sparse else 0, sum(schedule))
        self._steps, self._step = position.Steps(), -1
        self._measurements: list[Measurement] = []
        self._of_this_step: list[Measurement] = []
        self._frames: dict[int, Frames] = {}

    def begin(self) -> None:
        options = self._model_options["transformer_options"]
        if self._is_hindered(options):
            return
        if self._dense.safe_mode:
            feedback.wait_for_self_tests(self._patcher.load_device)
        wrappers = options.setdefault("wrappers", {})  # These options last for this run only.
        wrappers[WrappersMP.APPLY_MODEL] = {KEY: [self], **wrappers.get(WrappersMP.APPLY_MODEL, {})}
        self._status.announce(
            feedback.RESULT,
            f"The comparison takes {len(self._planned) * len(self._settings)} extra steps: {len(self._settings)} "
            f"settings at {_listed(self._planned)} of {sum(self._schedule)}.",
        )

    def _is_hindered(self, options: dict[str, Any]) -> bool:
        device, obstacle = self._patcher.load_device, obstacles.find(self._patcher, self._model_options, options)
        if self._dense.holds_back_int8((device.index or 0) if device.type == "cuda" else None):
            obstacle = "safe mode keeps INT8 attention off this card"
        if obstacle:
            self._planned = []
            self._status.announce(feedback.ENDING, f"The render goes on without the comparison: {obstacle}.")
        return obstacle is not None

    def __call__(
        self,
        model: Any,
        /,
        x: Tensor,
        t: Tensor,
        c_concat: Any = None,
        c_crossattn: Any = None,
        control: Any = None,
        transformer_options: dict[str, Any] | None = None,
        **conditions: Any,
    ) -> Tensor:
        options = transformer_options or {}
        evaluation = extra.Evaluation(model, x, t, c_concat, c_crossattn, control, options, conditions)
        if (step := self._steps.running(options)) is None:
            return evaluation()
        if step != self._step:
            self.end_step()
            self._step = step
        if step not in self._planned or not self._settings or self._is_hindered(options):
            return evaluation()
        # The render's own evaluation comes last, so that the next finds the card as it would without a comparison.
        # But in the first step it fills the model's caches, and so comes first.
        output = evaluation() if step == 0 else None
        try:
            with extra.interlude(self._patcher):
                self._compare(evaluation)
        except extra.Skipped as cause:
            self._status.announce(f"step {step}", f"Step {step + 1} was not compared: {cause}.")
        self._status.note("progress", "")
        return evaluation() if output is None else output

    def _compare(self, evaluation: extra.Evaluation) -> None:
        predictions: dict[str, list[Tensor]] = {}
        exact, apart, shapes = None, None, evaluation.conditions.get("latent_shapes")
        for setting, policy in list(self._settings.items()):
            self._status.note("progress", f"Now trying at step {self._step + 1}: {setting}.")
            self._status.show()
            try:
                prediction, seconds, tally = extra.run(evaluation, policy, self._patcher.model)
            except extra.Skipped as cause:
                del self._settings[setting]
                self._status.announce(setting, f"{setting} was skipped: {cause}.")
                continue
            if setting == EXACT:
                exact = prediction
            elif exact is not None:
                prediction = self._within_mask(prediction, exact)
            predictions[setting] = comfy.utils.unpack_latents(prediction, shapes) if shapes else [prediction]
            remarks = [] if setting == EXACT else tally.lines()[1:]
            if setting != EXACT and EXACT in predictions:
                apart = distance.between(predictions[setting], predictions[EXACT])
            density, _error = tally.sparsity() or (None, None)
            self._of_this_step.append(Measurement(setting, self._step, seconds, density, apart, remarks))
        if apart and 0 in (kinds := evaluation.options.get("cond_or_uncond", [0])):
            self._keep_frames(predictions, kinds.index(0) * len(evaluation.x) // len(kinds), apart.worst_frame)

    def _within_mask(self, prediction: Tensor, exact: Tensor) -> Tensor:
        """The sampler keeps only as much of a difference as its mask lets through."""
        if self._mask is None or self._mask.shape[1:] != prediction.shape[1:]:
            return prediction
        return exact.lerp(prediction, torch.cat([self._mask.cpu()] * (len(prediction) // len(self._mask))))

    def _keep_frames(self, predictions: dict[str, list[Tensor]], positive: int, frame: int) -> None:
        videos = {setting: distance.as_video(streams[0])[positive] for setting, streams in predictions.items()}
        caption = f"The prediction at step {self._step + 1}: latent frame {frame + 1} of {videos[EXACT].shape[1]}"
        latents = {setting: video[:, frame].clone() for setting, video in videos.items()}
        self._frames.setdefault(self._step, Frames(caption, latents))

    def rows(self) -> list[results.Row]:
        """Of the steps that are complete."""
        return results.rows_of([each for each in self._measurements if each.setting in self._settings], self._schedule)

    def end_step(self) -> None:
        self._measurements += self._of_this_step
        self._of_this_step = []
        if rows := self.rows():
            steps = sorted({each.step for each in self._measurements})
            step_cache = extra.STEP_CACHE in self._model_options["transformer_options"]
            heading = f"Compared at {_listed(steps)} of {sum(self._schedule)}:"
            text = "\n\n".join([heading, *results.paragraphs(rows, self._schedule, step_cache)])
            self._status.note(feedback.RESULT, text)
            self._status.show()

    def end(self) -> Image.Image | None:
        """Gives the picture, which shows the middle one of the compared steps."""
        self._status.note("progress", "")
        if not (rows := self.rows()):
            self._status.note(feedback.RESULT, "No step was compared.")
        if not (self._frames and rows and rows[0].setting == EXACT):
            return None
        frames = list(self._frames.values())[(len(self._frames) - 1) // 2]
        return draw_comparison(rows, frames, self._patcher.model.latent_format)


class Comparison:
    """Wraps the sampler, once the model is loaded with every node's patches."""

    def __init__(self, tolerances: list[float], steps: int, node_id: str | None) -> None:
        self.tolerances, self.steps, self.status = tolerances, steps, feedback.SamplingStatus(node_id)
        self._node_id = node_id
        self._pictures: list[dict[str, str]] = []  # One for each sampler of the prompt.

    def __deepcopy__(self, _memo: Any) -> "Comparison":
        return self

    def __call__(
        self, sampler: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any, **named: Any
    ) -> Any:
        Sampling.runs_begun += 1  # A render that only this node sees has not bypassed Keel.
        if not self.status.sampled_in(get_progress_state().dynprompt):
            self._pictures = []
        self.status.begin()
        mask = rest[_MASK_POSITION] if len(rest) > _MASK_POSITION else named.get("denoise_mask")
        run = Run(self, guider.model_patcher, extra_args["model_options"], sigmas.tolist(), mask)
        try:
            run.begin()
            samples = sampler(guider, sigmas, extra_args, *rest, **named)
            run.end_step()
            return samples
        except BaseException as error:
            self.status.note_ending(error)
            raise
        finally:
            try:
                if picture := run.end():
                    self._show(picture)
            except Exception as error:  # A full disk must not cost the render.
                self.status.note("picture", f"The picture was not saved: {getattr(error, 'strerror', None) or error}.")
            self.status.end()

    def _show(self, picture: Image.Image) -> None:
        """The node ended before sampling began, so the browser is told of this output as the executor would."""
        if self._node_id is None or (server := status_text.server()) is None:
            return
        pixels = torch.from_numpy(np.array(picture))[None] / 255
        (saved,) = importlib.import_module("nodes").SaveImage().save_images(pixels, "keel/compare")["ui"]["images"]
        self._pictures.append(saved)
        self.status.note("picture", f"The picture is output/keel/{saved['filename']}.")
        node = {"node": self._node_id, "display_node": self._node_id, "prompt_id": get_progress_state().prompt_id}
        server.send_sync("executed", node | {"output": {"images": list(self._pictures)}}, server.client_id)
