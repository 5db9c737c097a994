"""Finding the source of a function, a lambda or a class, including one that a notebook cell defined."""

import ast
import dis
import inspect
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from blocknas.errors import BlocknasError

DefinitionNode = ast.FunctionDef | ast.Lambda | ast.ClassDef


def _get_unwrapped_functions(definition: Any) -> list[FunctionType]:
    """Return a function itself, or the methods in a class body, without their decorators."""
    members = vars(definition).values() if inspect.isclass(definition) else [definition]
    unwrapped_members = (inspect.unwrap(getattr(member, "fget", member)) for member in members)
    return [member for member in unwrapped_members if isinstance(member, FunctionType)]


def _is_source_of(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        body_position = (node.body.lineno, node.body.end_lineno, node.body.col_offset, node.body.end_col_offset)
        return code.co_name == "<lambda>" and body_position in code.co_positions()
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        return node.name == code.co_name and first_line == code.co_firstlineno
    return False


def _parse_nodes(filename: str) -> list[ast.AST]:
    source = "".join(linecache.getlines(filename))
    try:
        tree = ast.parse(source)
    except SyntaxError:  # a cell with %magic or !shell lines
        from IPython.core.inputtransformer2 import TransformerManager

        tree = ast.parse(TransformerManager().transform_cell(source))
    return list(ast.walk(tree))


def _parse_class_nodes(filename: str, class_name: str) -> list[ast.ClassDef]:
    return [node for node in _parse_nodes(filename) if isinstance(node, ast.ClassDef) and node.name == class_name]


def _find_class_node(cls: type) -> ast.ClassDef | None:
    for method in _get_unwrapped_functions(cls):
        for node in _parse_class_nodes(method.__code__.co_filename, cls.__name__):
            if any(_is_source_of(statement, method.__code__) for statement in node.body):
                return node
    # A class without methods has no code object with its source position. Accept a match by name if it is unique.
    distinct_nodes = {}
    for filename in {*linecache.cache, getattr(inspect.getmodule(cls), "__file__", "")}:
        if any(f"class {cls.__name__}" in line for line in linecache.getlines(filename)):
            distinct_nodes.update({ast.dump(node): node for node in _parse_class_nodes(filename, cls.__name__)})
    return next(iter(distinct_nodes.values())) if len(distinct_nodes) == 1 else None


def _find_function_node(function: Any) -> ast.AST | None:
    code = inspect.unwrap(function).__code__
    return next((node for node in _parse_nodes(code.co_filename) if _is_source_of(node, code)), None)


def find_definition_node(definition: Any) -> DefinitionNode:
    node = _find_class_node(definition) if inspect.isclass(definition) else _find_function_node(definition)
    if not isinstance(node, DefinitionNode):
        raise BlocknasError(
            f"The source code of {definition.__name__} cannot be found in this process. Write it to a file, manually "
            "or with blocknas.save_space, and set `search.space` to FILE.py:FUNCTION."
        )
    return node


def _iter_loaded_globals(code: CodeType) -> Iterator[str]:
    stored_names = set()
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname == "STORE_NAME":
            stored_names.add(name)
        elif instruction.opname == "LOAD_GLOBAL" or (instruction.opname == "LOAD_NAME" and name not in stored_names):
            yield name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_loaded_globals(constant)


def find_free_variables(source: str) -> list[str]:
    """Return the names that `source` reads but does not define. Names in annotations are ignored."""
    code = compile(f"from __future__ import annotations\n{source}", "<space>", "exec")
    return [name for name in dict.fromkeys(_iter_loaded_globals(code)) if not name.startswith("__")]


def get_enclosing_namespace(definition: Any) -> dict[str, Any]:
    """Return the base classes, the globals and the closure variables of a function or class, by name."""
    namespace = {base.__name__: base for base in getattr(definition, "__bases__", ())}
    module = inspect.getmodule(definition)
    if module:
        namespace |= vars(module)
    functions = _get_unwrapped_functions(definition)
    for function in functions:
        has_source = bool(linecache.getline(function.__code__.co_filename, 1))  # false if `dataclass` generated it
        if has_source and function.__module__ == definition.__module__:
            namespace |= function.__globals__
    for function in functions:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        namespace |= {name: cell.cell_contents for name, cell in cells}
    return namespace
