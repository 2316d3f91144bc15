"""Global and shared memory. An access that leaves them, or is misaligned, raises before it touches anything.

Each access takes one address for each thread that makes it, and moves a row of bytes for each.
"""

import numpy as np

POISON = 0x7FF5_7FF5_7FF5_7FF5
"""What nothing has written: a NaN in every float type, and a huge integer."""


class AccessError(Exception):
    """A load or store is out of bounds or misaligned."""


def _check_alignment(addresses: np.ndarray, size: int) -> None:
    misaligned = addresses[addresses % size != 0]
    if len(misaligned):
        raise AccessError(f"misaligned access of {size} bytes at {misaligned[0]:#x}")


def _out_of_bounds(addresses: np.ndarray, size: int) -> AccessError:
    return AccessError(f"out-of-bounds access of {size} bytes at {addresses[0]:#x}")


class GlobalMemory:
    """The kernel's buffers, which are arrays of bytes. Their addresses are the real ones, on the host."""

    def __init__(self, buffers: list[np.ndarray]) -> None:
        self.buffers = [(buffer.ctypes.data, buffer) for buffer in buffers]

    def _locate(self, addresses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The buffer that is accessed, and the indices of the bytes in it.

        All threads must stay in the same buffer, so that straying into a neighbouring one is caught too.
        """
        _check_alignment(addresses, size)
        best = np.zeros(len(addresses), bool)
        for start, buffer in self.buffers:
            inside = (addresses >= start) & (addresses <= start + len(buffer) - size)
            if inside.all():
                return buffer, (addresses - start)[:, None] + np.arange(size)
            best = max(best, inside, key=np.count_nonzero)
        raise _out_of_bounds(addresses[~best], size)

    def load(self, programs: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        buffer, indices = self._locate(addresses, size)
        return buffer[indices]

    def store(self, programs: np.ndarray, addresses: np.ndarray, rows: np.ndarray) -> None:
        buffer, indices = self._locate(addresses, rows.shape[1])
        buffer[indices] = rows


class SharedMemory:
    """`size` bytes for each program, with addresses from 0."""

    def __init__(self, programs: int, size: int) -> None:
        poison = np.array([POISON], np.uint64).view(np.uint8)
        self.bytes = np.tile(np.resize(poison, size), (programs, 1))

    def _locate(self, addresses: np.ndarray, size: int) -> np.ndarray:
        addresses = addresses % 2**32
        _check_alignment(addresses, size)
        outside = addresses[addresses + size > self.bytes.shape[1]]
        if len(outside):
            raise _out_of_bounds(outside, size)
        return addresses[:, None] + np.arange(size)

    def load(self, programs: np.ndarray, addresses: np.ndarray, size: int) -> np.ndarray:
        return self.bytes[programs[:, None], self._locate(addresses, size)]

    def store(self, programs: np.ndarray, addresses: np.ndarray, rows: np.ndarray) -> None:
        self.bytes[programs[:, None], self._locate(addresses, rows.shape[1])] = rows
