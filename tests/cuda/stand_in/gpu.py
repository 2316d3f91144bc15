"""A GPU whose memory is the CPU's. Its clock is simulated: only launches advance it, by what a test says they cost."""

import contextlib
import ctypes
import itertools
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import ptx
import torch
import triton
from triton.backends.nvidia.driver import CudaDriver

from slidewin._core import ITEMSIZE
from slidewin._core.memory import reach
from slidewin._cuda.launch import WARP, KernelCall

from .library import Arrival, library

TRITONS_POINTERS = [0, 0]
"""Triton appends two pointers to scratch of its own, which these kernels do not have."""
TORCH_CUDA = (
    "current_device", "device", "get_device_name", "get_device_capability", "is_current_stream_capturing", "Stream",
    "current_stream", "set_stream", "stream", "synchronize", "empty_cache", "Event", "CUDAGraph", "graph",
)  # fmt: skip


class Launched(NamedTuple):
    call: KernelCall
    device: int
    arrival: Arrival


class StandIn:
    def __init__(self, monkeypatch):
        self.name = "a stand-in for an H100"
        self.launches = []
        self.milliseconds = 0.0
        self.cost = lambda call: 50.0
        self.after_launch = lambda call, buffers: None
        """A test may spoil the bytes of a launch's operands here."""
        self._devices, self._streams, self._capture = [0], {}, None
        self._handles = itertools.count(0x7F00_0000_1000, 16)
        self._monkeypatch = monkeypatch
        self._library = library()
        for name in TORCH_CUDA:
            monkeypatch.setattr(torch.cuda, name, getattr(self, name))
        driver = CudaDriver()
        driver.get_current_stream = lambda device: self._streams.get(device, self._default_stream).cuda_stream
        driver.get_empty_cache_for_benchmark = lambda: torch.empty(1)
        triton.runtime.driver.set_active(driver)  # which stays, since a kernel needs a driver when it is freed
        monkeypatch.setattr(KernelCall, "load", self._watching(KernelCall.load))

    def own_all_tensors(self):
        """Makes every tensor say that it is on CUDA, in the terms that slidewin asks."""
        for name, value in (("is_cuda", True), ("is_cpu", False)):
            self._monkeypatch.setattr(torch.Tensor, name, property(lambda tensor, value=value: value), raising=False)
        self._monkeypatch.setattr(torch.Tensor, "get_device", lambda tensor: 0, raising=False)

    def kernel_names(self):
        return [launched.call.kernel.__name__.removesuffix("_kernel") for launched in self.launches]

    def _watching(self, load):
        def watched_load(call, device):
            start = load(call, device)

            def watched_start(stream, pointers):
                self._library.latest.arrival = None
                start(stream, pointers)
                assert device == self.current_device()
                self._receive(call, pointers, self._library.latest.arrival)

            return watched_start

        return watched_load

    def _receive(self, call, pointers, arrival):
        """Checks what has reached the driver against the plan, and runs it."""
        assert [pointer is None for pointer in pointers] == [operand is None for operand in call.operands]
        assert arrival.arguments == [*filter(None, pointers), *call.integers, *TRITONS_POINTERS]
        assert (arrival.grid, arrival.block) == ([call.blocks, 1, 1], [call.warps * WARP, 1, 1])
        assert arrival.stream == self.current_stream().cuda_stream
        self.launches.append(Launched(call, self.current_device(), arrival))
        if self._capture is not None:
            self._capture.milliseconds += self.cost(call)
            return
        self.milliseconds += self.cost(call)
        buffers = [bytes_under(*pair) for pair in zip(filter(None, call.operands), arrival.arguments, strict=False)]
        sizes = dict(programs=arrival.grid[0], threads=arrival.block[0], shared_bytes=arrival.shared_bytes)
        ptx.run(arrival.ptx, arrival.arguments, buffers, **sizes)
        self.after_launch(call, buffers)

    # The rest has the names and the meaning of `torch.cuda`.

    def current_device(self):
        return self._devices[-1]

    @contextlib.contextmanager
    def device(self, number):
        self._devices.append(max(number, 0))  # a tensor on the CPU gives -1
        try:
            yield
        finally:
            self._devices.pop()

    def get_device_name(self, device=None):
        return self.name

    def get_device_capability(self, device=None):
        return 9, 0

    def is_current_stream_capturing(self):
        return self._capture is not None

    def Stream(self):
        return SimpleNamespace(cuda_stream=next(self._handles), synchronize=self.synchronize)

    @property
    def _default_stream(self):
        return SimpleNamespace(cuda_stream=0, synchronize=self.synchronize)

    def current_stream(self, device=None):
        return self._streams.get(self.current_device(), self._default_stream)

    def set_stream(self, stream):
        self._streams[self.current_device()] = stream

    def stream(self, stream):
        """All threads share the current stream here, and slidewin only hands it from one to another."""
        assert stream.cuda_stream == self.current_stream().cuda_stream
        return contextlib.nullcontext()

    def synchronize(self):
        assert self._capture is None, "waiting is forbidden during a capture"

    empty_cache = synchronize

    def Event(self, enable_timing):
        event = SimpleNamespace(synchronize=self.synchronize, elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.milliseconds)
        return event

    def CUDAGraph(self):
        """A replay only takes time, since the temporaries that its kernels would write are gone."""
        graph = SimpleNamespace(milliseconds=0.0)
        graph.replay = lambda: setattr(self, "milliseconds", self.milliseconds + graph.milliseconds)
        return graph

    @contextlib.contextmanager
    def graph(self, graph, stream=None):
        self._capture = graph
        try:
            yield
        finally:
            self._capture = None


def bytes_under(operand, address):
    """A writable view of an operand's memory, from its first element to its last."""
    assert address % operand.alignment == 0
    size = reach(operand.shape, operand.strides, ITEMSIZE[operand.dtype])[1]
    return np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
