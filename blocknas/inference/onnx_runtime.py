"""Loading an ONNX file as a function from windows to outputs."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from blocknas.data.source import Array

PredictFunction = Callable[[Array], Array]
INSTALL_COMMAND = "pip install 'blocknas[onnx]'"


def is_installed(*libraries: str) -> bool:
    return all(map(find_spec, libraries))


def disable_telemetry() -> None:
    """Call before anything that can import onnxruntime, which reads the variable when it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def _create_session(onnx_file: Path, thread_count: int, optimized_file: Path | None = None) -> Any:
    disable_telemetry()
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the caller's program has loaded it already
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count  # 0 is ONNX Runtime's default
    options.log_severity_level = 3  # errors only
    # Threads that busy-wait between the many small operations would take CPU time from other processes.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if optimized_file:
        # Higher levels would write operators that are specific to ONNX Runtime or to this processor.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(optimized_file)
    return onnxruntime.InferenceSession(onnx_file, options, providers=["CPUExecutionProvider"])


def write_optimized_model(onnx_file: Path, optimized_file: Path) -> None:
    _create_session(onnx_file, thread_count=1, optimized_file=optimized_file)


def load_onnx_predictor(onnx_file: Path, thread_count: int = 0) -> PredictFunction:
    session = _create_session(onnx_file, thread_count)
    return lambda windows: session.run(None, {"windows": np.ascontiguousarray(windows)})[0]
