"""Segment the nuclei in a noisy, unevenly lit volume. With `from scipy import ndimage`, it prints the same, later.

    python examples/segment_nuclei.py [--depth 64]

The volume is synthetic. `label` and `sum_labels` are SciPy's under either import.
"""

import argparse
import time

import numpy as np
from numpy.typing import NDArray

from slidewin import ndimage

RADIUS, BRIGHTNESS = 7, 600


def make_volume(shape: tuple[int, int, int]) -> NDArray[np.uint16]:
    rng = np.random.default_rng(0)
    light = np.broadcast_to(np.linspace(200, 1200, shape[-1]), shape).copy()
    ball = np.linalg.norm(np.indices((2 * RADIUS + 1,) * 3) - RADIUS, axis=0) <= RADIUS
    for corner in rng.integers(0, np.subtract(shape, ball.shape), (light.size // 50_000, 3)):
        light[tuple(map(slice, corner, corner + ball.shape))] += BRIGHTNESS * ball
    volume = rng.poisson(light).astype(np.uint16)
    volume[rng.random(shape) < 0.001] = 4095  # hot pixels
    return volume


def segment(volume: NDArray[np.uint16]) -> tuple[NDArray[np.int32], int]:
    denoised = ndimage.median_filter(volume, 5)
    foreground = ndimage.white_tophat(denoised, (1, 6 * RADIUS, 6 * RADIUS))
    smooth = ndimage.gaussian_filter(foreground, 1, output=np.float32)
    edges = ndimage.gaussian_gradient_magnitude(smooth, 1)
    cores = ndimage.binary_opening(smooth - 2 * edges > BRIGHTNESS / 2, iterations=2)
    return ndimage.label(ndimage.binary_dilation(cores, iterations=2, mask=smooth > BRIGHTNESS / 3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--depth", type=int, default=64, help="planes of 256x256 voxels")
    volume = make_volume((parser.parse_args().depth, 256, 256))
    start = time.perf_counter()
    labels, count = segment(volume)
    seconds = time.perf_counter() - start
    voxels = ndimage.sum_labels(labels > 0, labels, range(1, count + 1))
    print(f"{count} nuclei, of {np.median(voxels):.0f} voxels in the median and {voxels.sum():.0f} in all")
    print(f"segmented in {seconds:.2f} s")


if __name__ == "__main__":
    main()
