"""Runs an ONNX model on slidewin's kernels. A program for ONNX Runtime's CPU provider changes only its import.

It needs the `onnx` package, and never imports PyTorch or ONNX Runtime.
"""

from slidewin._core.version import __version__ as __version__
from slidewin.onnx._graph import ModelError
from slidewin.onnx._options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from slidewin.onnx._session import InferenceSession
from slidewin.onnx._signature import ModelMetadata, NodeArg

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]
