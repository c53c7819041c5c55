"""What scripts for onnxruntime expect beside `InferenceSession`."""

from dataclasses import dataclass, field
from enum import IntEnum

PROVIDER = "PopsimExecutionProvider"


class GraphOptimizationLevel(IntEnum):
    """It has no effect. The option `patterns` says how popsim rewrites a model."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """It has no effect."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass
class SessionOptions:
    """onnxruntime's settings. Those without a note here have no effect."""

    intra_op_num_threads: int = 0
    """Above 0, it is the option `threads`."""
    optimized_model_filepath: str = ""
    """The model is written there, as it was given."""
    enable_profiling: bool = False
    """Lets `end_profiling` write a trace, whose name begins with `profile_file_prefix`."""
    profile_file_prefix: str = "onnxruntime_profile_"
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    inter_op_num_threads: int = 0
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    use_deterministic_compute: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)
    _dims: dict[str, int] = field(default_factory=dict, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self._entries[key]

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """As the option `dims`."""
        self._dims[name] = size


@dataclass
class RunOptions:
    """onnxruntime's settings for one run. Only `terminate` has an effect."""

    terminate: bool = False
    """While it is set, a run is refused."""
    only_execute_path_to_fetches: bool = False
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self._entries[key]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says about itself."""

    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    ir_version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    """Scripts check that the CPU's is among them. Whichever they ask for, the model runs on the simulated IPU."""
    return [PROVIDER, "CPUExecutionProvider"]


def get_all_providers() -> list[str]:
    return get_available_providers()


def preload_dlls(*args: object, **kwargs: object) -> None:
    """It has no effect: popsim needs no other library."""


def get_device() -> str:
    """Where the arrays are, so that a script keeps its own there too."""
    return "CPU"


def set_default_logger_severity(severity: int) -> None:
    """It has no effect. popsim's warnings are Python's, and `warnings` filters them."""
