"""Prediction without the extra `onnx`, and the cache of loaded models."""

import sys

import numpy as np
import pytest
from helpers import make_dataset

import blocknas
from blocknas.inference.model_card import read_model_card
from blocknas.inference.model_loader import load_model


def test_result_predicts_without_onnx_and_reloads_changed_model(run_copy, finished_run, monkeypatch):
    for library in ("onnx", "onnxscript", "onnxruntime"):
        monkeypatch.setitem(sys.modules, library, None)
    result = blocknas.Result(run_copy, finished_run.summary)
    X, y, _ = make_dataset(seed=3).values()
    assert np.mean(result.predict(X, progress=False).predicted.astype(int) == y) > 0.85
    model_directory = run_copy / "model"
    assert "blocknas[onnx]" in read_model_card(model_directory).onnx_problem

    assert load_model(model_directory) is load_model(model_directory)
    weights_file = model_directory / "model.safetensors"
    weights_file.write_bytes(weights_file.read_bytes()[::-1])
    with pytest.raises(blocknas.BlocknasError, match="altered"):
        result.predict(X)
