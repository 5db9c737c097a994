"""Inferring the constructor arguments of a torch module, so that each fit can build it with new weights."""

import inspect
import re
from typing import Any

import torch
from torch import nn

from blocknas.errors import BlocknasError

# Their layers expose every argument that affects the network, though not always under the argument's name.
_KNOWN_LIBRARIES = ("torch.", "braindecode.")


def _is_from_known_library(module: nn.Module) -> bool:
    return type(module).__module__.startswith(_KNOWN_LIBRARIES)


def _describe_structure(module: nn.Module) -> tuple[list[Any], list[Any]]:
    """Describe the layers, their attributes and the parameter shapes of `module`, but not the parameter values."""
    base_attributes = vars(nn.Module())
    skips_private = _is_from_known_library(module)  # their private attributes are internal state
    layers = []
    for layer in module.modules():
        attributes = {
            name: re.sub(" at 0x[0-9a-f]+", "", repr(value))
            for name, value in vars(layer).items()
            if name not in base_attributes and not (skips_private and name.startswith("_"))
        }
        layers.append((type(layer).__qualname__, attributes))
    parameters = [
        None if nn.parameter.is_lazy(parameter) else (parameter.shape, parameter.requires_grad)
        for parameter in module.parameters()
    ]
    return layers, parameters


def _read_constructor_arguments(module: nn.Module) -> tuple[list[Any], dict[str, Any]]:
    if type(module) in (nn.Sequential, nn.ModuleList):
        layers = [layer for layer in module._modules.values() if layer is not None]
        if any(layers.count(layer) > 1 and layer.state_dict() for layer in layers):
            raise ValueError("A layer with weights occurs twice, and would be rebuilt as two independent layers.")
        arguments: list[Any] = layers if isinstance(module, nn.Sequential) else [layers]
        return arguments, {}
    keywords = {}
    for name, parameter in inspect.signature(type(module)).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        try:
            value = getattr(module, name)
        except (AttributeError, ValueError):  # braindecode raises ValueError for an argument that was not passed
            if _is_from_known_library(module):
                continue
            raise
        if isinstance(parameter.default, bool) and (value is None or isinstance(value, torch.Tensor)):
            value = value is not None  # a flag such as `bias` is stored as a tensor or None
        if repr(value) != repr(parameter.default):
            keywords[name] = value
    return [], keywords


def infer_constructor_arguments(module: nn.Module) -> tuple[list[Any], dict[str, Any]]:
    """Read the arguments from the attributes of the same names, and verify them by building a second module."""
    try:
        arguments, keywords = _read_constructor_arguments(module)
        with torch.random.fork_rng(devices=[]):
            rebuilt_module = type(module)(*arguments, **keywords)
            has_same_structure = _describe_structure(rebuilt_module) == _describe_structure(module)
    except Exception:  # a user's constructor may raise anything
        has_same_structure = False
    if not has_same_structure:
        name = type(module).__name__
        raise BlocknasError(
            f"Each fit builds a new network, but the constructor arguments of this {name} cannot be inferred from its "
            f"attributes. Pass its class, or a function such as `lambda trial, shape: {name}(…)`."
        )
    return arguments, keywords
