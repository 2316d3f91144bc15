"""A session's settings, and ONNX Runtime's small functions. A setting that cannot change a result is accepted."""

from __future__ import annotations

import enum
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from slidewin._runtime.thread_pool import MAX_THREADS

CPU = "CPUExecutionProvider"
Provider = str | tuple[str, Mapping[str, object]]


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Only the threads, the precision, the overridden sizes and the entry on denormals have any effect."""

    intra_op_num_threads: int = 0
    """With 0, a call uses `slidewin.get_num_threads()`."""
    precision: str | None = None
    """With None, arithmetic is as wide as the model says. With "bfloat16", dense products may round their operands."""
    inter_op_num_threads: int = 0
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    fixed_sizes: dict[str, int] = field(default_factory=dict)
    """Each of these symbolic sizes is taken to have this value."""
    _entries: dict[str, str] = field(default_factory=dict)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    @property
    def zeroes_denormals(self) -> bool:
        return self._entries.get("session.set_denormal_as_zero") == "1"

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        if not isinstance(size, int) or size < 0:
            raise ValueError(f"the size {name!r} must be an integer of at least 0, not {size!r}")
        self.fixed_sizes[name] = size


@dataclass(slots=True)
class RunOptions:
    """None of these can change a result."""

    logid: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """ONNX Runtime's entries concern its memory and its devices, so none has any effect."""


def check_options(options: SessionOptions) -> None:
    if not isinstance(options, SessionOptions):
        raise TypeError(f"sess_options must be a slidewin.onnx.SessionOptions, not {type(options).__name__}")
    threads = options.intra_op_num_threads
    if not hasattr(threads, "__index__") or not 0 <= threads <= MAX_THREADS:
        raise ValueError(f"intra_op_num_threads={threads!r} must be an integer from 0 to {MAX_THREADS}")
    if options.precision not in (None, "float32", "bfloat16"):
        raise ValueError(f"precision={options.precision!r} must be None, 'float32' or 'bfloat16'")
    if options.enable_profiling:
        raise ValueError("enable_profiling is not available; session.explain(feeds) times each step")
    if options.optimized_model_filepath:
        raise ValueError("optimized_model_filepath is not available: slidewin writes no model")


def check_providers(providers: Sequence[Provider] | None) -> None:
    """Like a build of ONNX Runtime that lacks a provider, this warns and takes the CPU."""
    names = [each if isinstance(each, str) else each[0] for each in providers or ()]
    if missing := [name for name in names if name != CPU]:
        warnings.warn(f"{', '.join(missing)} is not available; the model runs on {CPU}", stacklevel=3)


def get_available_providers() -> list[str]:
    return [CPU]


def get_all_providers() -> list[str]:
    return [CPU]


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """slidewin logs nothing."""


def set_default_logger_verbosity(level: int) -> None:
    """slidewin logs nothing."""


def disable_telemetry_events() -> None:
    """slidewin has no telemetry."""
