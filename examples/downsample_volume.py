"""Halve a volume on disk along each axis, holding only a few chunks of it in memory.

    python examples/downsample_volume.py [--size 1024] [--chunk 128] [--workers 2]

The volume is synthetic and lives in a temporary directory. Peak memory is that of all arrays and Python objects,
as tracemalloc counts them; pages of the two files belong to the system's cache, which drops them as needed.
"""

import argparse
import tempfile
import tracemalloc
from pathlib import Path

import dask.array as da
import numpy as np
from numpy.lib.format import open_memmap

import slidewin


def write_volume(path: Path, size: int) -> None:
    volume = open_memmap(path, "w+", np.uint16, (size, size, size))
    plane = np.random.default_rng(0).integers(0, 4096, (size, size), np.uint16)
    for depth in range(size):
        volume[depth] = plane + depth


def open_chunked(path: Path, chunk: int) -> da.Array:
    """Each task reads its own chunk. `dask.array.from_array` would copy the whole file into memory."""

    def read(block_info: dict) -> np.ndarray:
        region = tuple(slice(*bounds) for bounds in block_info[None]["array-location"])
        return np.array(np.load(path, mmap_mode="r")[region])

    volume = np.load(path, mmap_mode="r")
    chunks = da.core.normalize_chunks(chunk, volume.shape)
    return da.map_blocks(read, chunks=chunks, meta=np.empty((0, 0, 0), volume.dtype))


def shrink(volume: np.ndarray | da.Array) -> np.ndarray | da.Array:
    """Neighbouring windows overlap, so each chunk needs a halo from those around it."""
    return slidewin.avg_pool(volume, (3, 3, 3), stride=2, padding=1, count_include_pad=False)


def downsample(source: Path, target: Path, chunk: int, workers: int) -> None:
    small = shrink(open_chunked(source, chunk))
    da.store(small, open_memmap(target, "w+", small.dtype, small.shape), lock=False, num_workers=workers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=1024, help="voxels along each side")
    parser.add_argument("--chunk", type=int, default=128, help="voxels along each side of a chunk")
    parser.add_argument("--workers", type=int, default=2, help="threads")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        source, target = Path(directory, "volume.npy"), Path(directory, "small.npy")
        write_volume(source, args.size)
        tracemalloc.start()
        downsample(source, target, args.chunk, args.workers)
        peak, size = tracemalloc.get_traced_memory()[1], source.stat().st_size
        tracemalloc.stop()
        if not np.array_equal(np.load(target, mmap_mode="r"), shrink(np.load(source, mmap_mode="r"))):
            raise SystemExit("the result differs from that of one call on the whole volume")
    print(f"volume {size / 2**20:.0f} MiB, peak memory {peak / 2**20:.0f} MiB ({peak / size:.1%} of the volume)")


if __name__ == "__main__":
    main()
