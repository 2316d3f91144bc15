"""OpenCV's image filters and SciPy's running maximum, writing into an existing array."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from slidewin._bench.trial import Array, Trial


def opencv(trial: Trial) -> Iterator[Callable[[], object]]:
    case = trial.case
    if not _is_filter(trial) or case.rank != 2 or case.shape[2] == 1:
        return
    import cv2

    cv2.setNumThreads(trial.threads)
    if case.op == "avg_pool":
        yield _into_buffer(trial, lambda x, y: cv2.blur(x, case.kernel[::-1], y, borderType=cv2.BORDER_CONSTANT))
    else:
        morph, element = cv2.dilate if case.op == "max_pool" else cv2.erode, np.ones(case.kernel, np.uint8)
        yield _into_buffer(trial, lambda x, y: morph(x, element, y))


def scipy(trial: Trial) -> Iterator[Callable[[], object]]:
    case = trial.case
    if not _is_filter(trial) or case.rank != 1 or case.op == "avg_pool":
        return
    from scipy import ndimage

    running = ndimage.maximum_filter1d if case.op == "max_pool" else ndimage.minimum_filter1d
    yield _into_buffer(trial, lambda x, y: running(x, case.kernel[0], output=y, mode="nearest"))


def _is_filter(trial: Trial) -> bool:
    """Whether a centred window visits every element of a single plane."""
    case = trial.case
    return (
        case.op in ("max_pool", "min_pool", "avg_pool")
        and trial.dtype in ("float32", "float64", "uint8")
        and case.shape[:2] == (1, 1)
        and case.out_shape == case.shape
        and max(case.stride + case.dilation) == 1
        and case.count_include_pad
        and not case.return_indices
    )


def _into_buffer(trial: Trial, apply: Callable[[Array, Array], object]) -> Callable[[], object]:
    result = np.asarray(trial.result_buffer())
    x, y = np.asarray(trial.operands[0])[0, 0], result[0, 0]

    def call() -> object:
        apply(x, y)
        return result

    return call
