"""Converting a network to an ONNX file that ONNX Runtime loads and runs quickly."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from blocknas.inference.onnx_runtime import disable_telemetry, load_onnx_predictor, write_optimized_model

_OPSET_VERSION = 20


def _create_translations() -> dict[Callable[..., Any], Callable[..., Any]]:
    """Return ONNX equivalents of the operators whose standard translation is several times slower in ONNX Runtime."""
    import onnxscript

    op: Any = getattr(onnxscript, f"opset{_OPSET_VERSION}")

    def select_indices(x: Any, dim: int, indices: Any) -> Any:
        """On the last axis, `Gather` copies one value at a time."""
        rank = len(x.shape)
        indices = op.Reshape(indices, op.Constant(value_ints=[-1]))
        if rank == 1 or dim % rank < rank - 1:
            return op.Gather(x, indices, axis=dim)
        leading_shape = op.Concat(op.Shape(x, end=-1), op.Constant(value_ints=[1]), axis=0)
        return op.GatherElements(x, op.Expand(indices, leading_shape), axis=-1)

    def raise_to_power(x: Any, exponent: Any) -> Any:
        if isinstance(exponent, float) and not x.dtype.is_floating_point():
            x = op.Cast(x, to=onnxscript.FLOAT.dtype)
        return op.Mul(x, x) if exponent == 2 else op.Pow(x, op.CastLike(exponent, x))

    def split_by_sizes(x: Any, sizes: Any, dim: int = 0) -> Any:
        """`SplitToSequence` would copy each part twice."""
        axes = op.Constant(value_ints=[dim])
        parts = []
        start = op.Constant(value_ints=[0])
        for size in sizes:
            stop = op.Add(start, op.Reshape(size, op.Constant(value_ints=[1])))
            parts.append(op.Slice(x, start, stop, axes))
            start = stop
        return parts

    def split_evenly(x: Any, size: Any, dim: int = 0) -> Any:
        length = x.shape[dim]
        if isinstance(length, int) and isinstance(size, int) and length > size and length % size == 0:
            return op.Split(x, axis=dim, num_outputs=length // size)
        return op.SplitToSequence(x, size, axis=dim)

    return {
        torch.ops.aten.split.Tensor: split_evenly,
        torch.ops.aten.index_select.default: select_indices,
        torch.ops.aten.pow.Tensor_Scalar: raise_to_power,
        torch.ops.aten.split_with_sizes.default: split_by_sizes,
    }


def _simplify_onnx_file(path: Path) -> None:
    """Remove the operators that are constant or repeated, which ONNX Runtime would otherwise do on each load.

    The file stays as it is if it would grow, since a small network computes large constants from few parameters.
    """
    import onnx

    model = onnx.load(path)
    with tempfile.TemporaryDirectory(prefix="blocknas-") as directory:
        optimized_file = Path(directory) / path.name
        write_optimized_model(path, optimized_file)
        model.graph.CopyFrom(onnx.load(optimized_file).graph)  # that file also imports ONNX Runtime's own operator sets
    if model.ByteSize() < path.stat().st_size:
        onnx.save(model, path)


def export_onnx(network: torch.nn.Module, windows: torch.Tensor, path: Path) -> float:
    """Export `network` to `path`, and return the maximum error of ONNX Runtime against torch at several batch sizes.

    The error is absolute for probabilities. In a regression it is relative to the largest output.
    """
    disable_telemetry()  # the exporter can import onnxruntime
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network,
            (windows[[0, -1, 0]],),
            input_names=["windows"],
            output_names=["probabilities"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            opset_version=_OPSET_VERSION,
            custom_translation_table=_create_translations(),
            optimize=False,  # the optimizer treats epsilon constants as zero, which makes flat windows non-finite
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # these hold stack traces with local paths
    program.save(path)
    _simplify_onnx_file(path)

    predict_with_onnx = load_onnx_predictor(path)
    batches = (windows, windows[:1], torch.zeros_like(windows[:2]))
    with torch.no_grad():
        expected_outputs = [network(batch).numpy() for batch in batches]
    errors = [
        np.abs(predict_with_onnx(batch.numpy()) - expected).max()
        for batch, expected in zip(batches, expected_outputs, strict=True)
    ]
    is_regression = expected_outputs[0].shape[1] == 1
    scale = np.abs(expected_outputs[0]).max() if is_regression else 1
    return float(np.max(errors) / scale)
