"""`save_space` writes an in-memory search space to a file that builds the same network."""

import dataclasses
import functools
import runpy
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from optuna.trial import FixedTrial
from torch import nn

import blocknas
from blocknas import BlocknasError
from blocknas.models.network import DataShape

SHAPE = DataShape(channels=2, samples=16, classes=3)
WIDTHS = [4, np.int64(8)]
WINDOWS = torch.randn(5, 2, 16, generator=torch.Generator().manual_seed(0))


def make_spaces():
    """Pair each space with a factory of its expected network. The spaces are local, so they cannot be imported."""

    @dataclasses.dataclass
    class Sizes:
        kernel: int = 3

    sizes = Sizes(kernel=5)

    class Base(nn.Module):
        gain = 2.0

        def forward(self, x):
            return self.gain * self.out(F.gelu(self.conv(x)).mean(2))

    class Net(Base):
        def __init__(self, n_chans, n_outputs, width=WIDTHS[1]):
            super().__init__()
            self.n_chans = n_chans
            self.n_outputs = n_outputs
            self.width = width
            self.conv = nn.Conv1d(n_chans, width, sizes.kernel)
            self.out = nn.Linear(width, n_outputs)

    def build_network(trial, shape: DataShape) -> "Undefined":  # noqa: F821
        return Net(shape.channels, shape.classes, trial.suggest_categorical("width", WIDTHS))

    def build_layers():
        return nn.Sequential(nn.Conv1d(2, 4, 3, stride=2, bias=False), nn.ELU(0.5), nn.Flatten(), nn.Linear(28, 3))

    loop_lambdas = [lambda trial, shape, width=width: Net(2, 3, width) for width in (5, 6)]
    return {
        "function": (build_network, lambda: Net(2, 3, 4)),
        "class": (Net, lambda: Net(2, 3)),
        "partial": (functools.partial(Net, width=7), lambda: Net(2, 3, 7)),
        "lambda": (loop_lambdas[0], lambda: Net(2, 3, 5)),
        "second lambda of a line": ((lambda t, s: Net(2, 3, 1), lambda t, s: Net(2, 3, 2))[1], lambda: Net(2, 3, 2)),
        "module": (Net(2, 3, 6), lambda: Net(2, 3, 6)),
        "layers": (build_layers(), build_layers),
    }


def compute_outputs(build_network):
    torch.manual_seed(0)
    return build_network().eval()(WINDOWS)


def load_space(reference):
    filename, _, function_name = reference.rpartition(":")
    return runpy.run_path(filename)[function_name]


@pytest.mark.parametrize("kind", make_spaces())
def test_saved_space_builds_same_network(kind, tmp_path):
    space, build_expected = make_spaces()[kind]
    build_network = load_space(blocknas.save_space(space, tmp_path / "space.py"))
    actual = compute_outputs(lambda: build_network(FixedTrial({"width": 4, "lr": 1e-3}), SHAPE))
    assert torch.equal(actual, compute_outputs(build_expected))


def make_unsupported_spaces():
    mean = np.zeros(2)
    shared = nn.Linear(2, 2)

    class UnstoredArgument(nn.Module):
        def __init__(self, gain=1):
            super().__init__()
            self.weight = nn.Parameter(gain * torch.randn(2))

    edited = nn.Conv1d(2, 2, 3)
    edited.note = "set after construction"

    class RequiredArgument(nn.Module):
        def __init__(self, hidden): ...

    return {
        "`mean`, which holds a ndarray": lambda trial, shape: nn.Linear(len(mean), 2),
        "`shared`, a torch module instance": lambda trial, shape: shared,
        "this UnstoredArgument cannot be inferred": UnstoredArgument(gain=9),
        "this Conv1d cannot be inferred": nn.Sequential(edited),
        "this Sequential cannot be inferred": nn.Sequential(shared, shared),
        "class needs hidden": RequiredArgument,
        r"function of \(trial, shape\)": lambda: None,
    }


@pytest.mark.parametrize("message", make_unsupported_spaces())
def test_save_space_rejects_unsupported_space(message, tmp_path):
    with pytest.raises(BlocknasError, match=message):
        blocknas.save_space(make_unsupported_spaces()[message], tmp_path / "space.py")


def test_save_space_does_not_overwrite_user_file(tmp_path):
    (tmp_path / "models.py").write_text("user_value = 1")
    with pytest.raises(BlocknasError, match="did not write"):
        blocknas.save_space(make_spaces()["class"][0], tmp_path / "models.py")


def test_saved_space_imports_local_module_from_another_directory(tmp_path, monkeypatch):
    (tmp_path / "my_models.py").write_text("def build(trial, shape): return 42")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        reference = blocknas.save_space(__import__("my_models").build, tmp_path / "other/space.py")
    del sys.modules["my_models"]
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert load_space(reference)(None, None) == 42
