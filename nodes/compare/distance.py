"""How far one prediction is from another."""

from typing import NamedTuple

from torch import Tensor
from torch.linalg import vector_norm

_WITHIN_A_FRAME = (0, 1, 3, 4)


class Distance(NamedTuple):
    """Relative L2 distances."""

    video: float
    audio: float | None
    worst: float
    worst_frame: int


def as_video(latent: Tensor) -> Tensor:
    """[batch, channels, frames, height, width]. An image is one frame."""
    return latent.reshape(*latent.shape[:2], *[1] * (5 - latent.ndim), *latent.shape[2:])


def _relative(found: Tensor, exact: Tensor, axes: tuple[int, ...] | None = None) -> Tensor:
    distance: Tensor = vector_norm(found - exact, dim=axes) / vector_norm(exact, dim=axes).clamp(min=1e-30)
    return distance


def between(found: list[Tensor], exact: list[Tensor]) -> Distance:
    """Each is a video, and perhaps its audio."""
    worst, frame = _relative(as_video(found[0]), as_video(exact[0]), _WITHIN_A_FRAME).max(0)
    audio = float(_relative(found[1], exact[1])) if len(exact) > 1 else None
    return Distance(float(_relative(found[0], exact[0])), audio, float(worst), int(frame))
