"""Converting Python objects to source code. Importable objects are imported, and all others are defined again."""

import ast
import builtins
import dataclasses
import functools
import inspect
import math
import site
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from blocknas.api.space_export.definitions import find_definition_node, find_free_variables, get_enclosing_namespace
from blocknas.api.space_export.instances import infer_constructor_arguments
from blocknas.errors import BlocknasError

_MISSING = object()


def _is_importable(value: Any) -> bool:
    """Check whether another process can import `value` by its module and name."""
    module_name = getattr(value, "__module__", None) or "__main__"
    package = sys.modules.get(module_name.partition(".")[0])
    if module_name == "__main__" or package is None:
        return False
    is_on_disk = getattr(package, "__file__", None) or getattr(package, "__path__", None)
    if not is_on_disk and package.__name__ not in sys.builtin_module_names:
        return False
    return getattr(sys.modules.get(module_name), getattr(value, "__name__", ""), None) is value


def _is_installed(path: Path) -> bool:
    directories = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return any(path.is_relative_to(directory) for directory in directories)


class SourceGenerator:
    """Generates expressions, and collects the imports and definitions that they depend on."""

    def __init__(self) -> None:
        # The two dicts serve as ordered sets.
        self._sys_path_statements: dict[str, None] = {}
        self._import_statements: dict[str, None] = {}
        self._definitions: list[str] = []
        self._bound_values: dict[str, Any] = {}

    def render_source(self) -> str:
        header = ["from __future__ import annotations"]
        if self._sys_path_statements:
            header += ["import sys", *self._sys_path_statements]
        header += self._import_statements
        return "\n\n\n".join(["\n".join(header), *self._definitions])

    def generate_expression(self, value: Any, name: str) -> str:
        """Return an expression that evaluates to `value`. `name` identifies the value in error messages."""
        generate_item = functools.partial(self.generate_expression, name=name)
        if isinstance(value, np.generic):
            return generate_item(value.item())
        if type(value) is float and not math.isfinite(value):
            return f"float({str(value)!r})"
        if value is None or type(value) in (bool, int, float, str, bytes, range):
            return repr(value)
        if type(value) is list:
            return f"[{', '.join(map(generate_item, value))}]"
        if type(value) is tuple:
            items = ", ".join(map(generate_item, value))
            return f"({items},)" if len(value) == 1 else f"({items})"
        if type(value) in (set, frozenset):
            return f"{type(value).__name__}([{', '.join(sorted(map(generate_item, value)))}])"
        if type(value) is dict:
            return "{" + ", ".join(f"{generate_item(key)}: {generate_item(item)}" for key, item in value.items()) + "}"
        if isinstance(value, ModuleType):
            self._add_import(value.__name__)
            return value.__name__
        if isinstance(value, torch.dtype):
            self._add_import("torch")
            return str(value)
        if isinstance(value, functools.partial):
            return self._generate_call(functools.partial, (value.func, *value.args), value.keywords, name)
        if isinstance(value, nn.Module):
            arguments, keywords = infer_constructor_arguments(value)
            return self._generate_call(type(value), arguments, keywords, name)
        if _is_importable(value):
            self._add_import(value.__module__)
            return f"{value.__module__}.{value.__name__}"
        if inspect.isclass(value) or inspect.isfunction(value):
            return self._add_definition(value)
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
            return self._generate_call(type(value), (), fields, name)
        raise BlocknasError(
            f"The space uses `{name}`, which holds a {type(value).__name__}. A space may use modules, functions, "
            "classes and plain values such as numbers, but no data, which could leak a test subject into its model. "
            "Read sizes from the argument `shape`."
        )

    def _generate_call(self, function: Any, arguments: Any, keywords: dict[str, Any], name: str) -> str:
        expressions = [self.generate_expression(value, name) for value in arguments]
        expressions += [f"{key}={self.generate_expression(value, key)}" for key, value in keywords.items()]
        return f"{self.generate_expression(function, name)}({', '.join(expressions)})"

    def _add_import(self, module_name: str) -> None:
        self._import_statements[f"import {module_name}"] = None
        filename = getattr(sys.modules[module_name], "__file__", None)
        if not filename or module_name.partition(".")[0] == "blocknas" or _is_installed(Path(filename)):
            return
        path = Path(filename).absolute()
        depth = module_name.count(".")
        if path.stem == "__init__":
            depth += 1
        self._sys_path_statements[f"sys.path.append({str(path.parents[depth])!r})"] = None

    def _reserve_name(self, name: str, value: Any) -> bool:
        """Bind `name` to `value`. Return False if it was bound to `value` already."""
        is_new = name not in self._bound_values
        if self._bound_values.setdefault(name, value) is not value:
            raise BlocknasError(
                f"The space uses two different objects that are both named `{name}`. Rename one of them. If a cell was "
                "executed twice, also execute the cells that depend on it again."
            )
        return is_new

    def _add_definition(self, definition: Any) -> str:
        """Add the source of a function or class and of its dependencies. Return an expression that refers to it."""
        node = find_definition_node(definition)
        if not isinstance(node, ast.Lambda) and not self._reserve_name(node.name, definition):
            return node.name
        namespace = get_enclosing_namespace(definition)
        if not isinstance(node, ast.ClassDef):
            self._inline_defaults(node.args, inspect.unwrap(definition))
        source = ast.unparse(node)
        for name in find_free_variables(source):
            if name in namespace and namespace[name] is not getattr(builtins, name, _MISSING):
                self._add_variable(name, namespace[name])
        self._add_submodule_imports(node, namespace)
        if isinstance(node, ast.Lambda):
            return f"({source})"
        self._definitions.append(source)
        return node.name

    def _inline_defaults(self, arguments: ast.arguments, function: Any) -> None:
        """Replace each default expression with the value that it had when `function` was defined."""
        defaults = zip(arguments.defaults, function.__defaults__ or (), strict=True)
        arguments.defaults = [ast.Name(self.generate_expression(value, ast.unparse(node))) for node, value in defaults]
        for index, argument in enumerate(arguments.kwonlyargs):
            if arguments.kw_defaults[index]:
                value = function.__kwdefaults__[argument.arg]
                arguments.kw_defaults[index] = ast.Name(self.generate_expression(value, argument.arg))

    def _add_submodule_imports(self, definition_node: ast.AST, namespace: dict[str, Any]) -> None:
        """Import the submodules that are accessed as attributes, since `import scipy.signal` binds only `scipy`."""
        for node in ast.walk(definition_node):
            if isinstance(node, ast.Attribute):
                variable, _, attribute_path = ast.unparse(node).partition(".")
                package = namespace.get(variable)
                if isinstance(package, ModuleType) and f"{package.__name__}.{attribute_path}" in sys.modules:
                    self._add_import(f"{package.__name__}.{attribute_path}")

    def _add_variable(self, name: str, value: Any) -> None:
        if self._bound_values.get(name, _MISSING) is value:
            return
        if isinstance(value, nn.Module):
            raise BlocknasError(
                f"The space uses `{name}`, a torch module instance, whose weights all fits would share. "
                "Build it inside the function."
            )
        expression = self.generate_expression(value, name)
        if expression != name and self._reserve_name(name, value):
            self._definitions.append(f"{name} = {expression}")
