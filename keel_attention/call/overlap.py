"""Whether strided views hold any of the same bytes. Views that interleave, as slices of a fused QKV do, need not."""

from collections import Counter

from torch import Tensor


def same_view(a: Tensor, b: Tensor) -> bool:
    return a.data_ptr() == b.data_ptr() and a.shape == b.shape and _steps(a) == _steps(b)


def within(tensor: Tensor) -> bool:
    """False if each axis steps over all the finer ones, as in any view made by slicing and permuting."""
    if tensor.is_contiguous():
        return False
    covered = tensor.element_size()
    for step, last in sorted(_steps(tensor)):
        if step < covered:
            return True
        covered += step * last
    return False


def between(a: Tensor, b: Tensor) -> bool:
    ours, theirs = a.untyped_storage(), b.untyped_storage()
    if not -ours.nbytes() < ours.data_ptr() - theirs.data_ptr() < theirs.nbytes():  # The usual case, and quick.
        return False
    if a.is_meta or a.numel() == 0 or b.numel() == 0:
        return False
    # They overlap if some steps up from a's first byte and some steps down from b's last byte meet.
    counts = Counter({1: a.element_size() + b.element_size() - 2})
    for step, last in _steps(a) + _steps(b):
        counts[step] += last
    last_byte = b.data_ptr() + sum(step * last for step, last in _steps(b)) + b.element_size() - 1
    return _sums_to(last_byte - a.data_ptr(), sorted((item for item in counts.items() if item[0]), reverse=True))


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """The stride in bytes and the last index of each axis that has more than one."""
    item = tensor.element_size()
    return [(stride * item, size - 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _sums_to(total: int, steps: list[tuple[int, int]]) -> bool:
    """Whether `total` is a sum of these steps, largest first, each taken at most its count of times."""
    if not steps:
        return total == 0
    (step, count), *finer = steps
    fewest = max(0, -((sum(size * times for size, times in finer) - total) // step))
    return any(_sums_to(total - step * times, finer) for times in range(fewest, min(count, total // step) + 1))
