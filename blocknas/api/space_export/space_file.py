"""Generating the source file of a search space that was passed as a function, a torch module or its class."""

import functools
import inspect
from typing import Any

from torch import nn

from blocknas.api.space_export.writer import SourceGenerator
from blocknas.errors import BlocknasError, format_list

SPACE_FUNCTION_NAME = "blocknas_space"
# The constructor parameters that are passed automatically, and the expression for each.
_AUTOMATIC_ARGUMENTS = {
    "trial": "trial",
    "shape": "shape",
    **dict.fromkeys(("channels", "in_channels", "n_channels", "n_chans", "num_channels"), "shape.channels"),
    **dict.fromkeys(("samples", "n_samples", "n_times", "length"), "shape.samples"),
    **dict.fromkeys(("classes", "n_classes", "num_classes", "outputs", "n_outputs"), "shape.classes"),
}
_SUGGEST_LEARNING_RATE = 'trial.suggest_float("lr", 5e-4, 1e-2, log=True)'


def _format_constructor_arguments(constructor: Any) -> str:
    """Format the automatic arguments for `constructor`, which is a class or a `functools.partial` of one."""
    bound_keywords = getattr(constructor, "keywords", {})
    arguments = []
    missing_names = []
    for name, parameter in inspect.signature(constructor).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) or name in bound_keywords:
            continue
        if name in _AUTOMATIC_ARGUMENTS:
            arguments.append(f"{name}={_AUTOMATIC_ARGUMENTS[name]}")
        elif parameter.default is parameter.empty:
            missing_names.append(name)
    if missing_names:
        raise BlocknasError(
            f"The network's class needs {format_list(missing_names)}, but only {', '.join(_AUTOMATIC_ARGUMENTS)} are "
            "passed automatically. Bind other arguments with functools.partial, or write a function of (trial, shape) "
            "that builds the network."
        )
    return ", ".join(arguments)


def _generate_body(space: Any, generator: SourceGenerator) -> list[str]:
    if isinstance(space, nn.Module):
        return [_SUGGEST_LEARNING_RATE, f"return {generator.generate_expression(space, 'the module')}"]
    constructor = space.func if isinstance(space, functools.partial) else space
    if inspect.isclass(constructor) and issubclass(constructor, nn.Module):
        arguments = _format_constructor_arguments(space)
        return [
            f"network = {generator.generate_expression(space, 'the class')}({arguments})",
            'if "lr" not in trial.params:',
            f"    {_SUGGEST_LEARNING_RATE}",
            "return network",
        ]
    try:
        inspect.signature(space).bind("trial", "shape")
    except TypeError:
        raise BlocknasError(
            "`search.space` must be a function of (trial, shape), a torch module or its class, or FILE.py:FUNCTION, "
            f"but is {space!r}."
        ) from None
    return [f"return {generator.generate_expression(space, 'the space')}(trial, shape)"]


def generate_space_source(space: Any) -> str:
    """Generate a module whose function `SPACE_FUNCTION_NAME` builds the network.

    Spaces that differ only in comments or formatting give the same text.
    """
    generator = SourceGenerator()
    body = _generate_body(space, generator)
    function_source = "\n    ".join([f"def {SPACE_FUNCTION_NAME}(trial, shape):", *body])
    return f"{generator.render_source()}\n\n\n{function_source}\n"
