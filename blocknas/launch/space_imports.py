"""Hashing the user modules that a custom search space imports, because editing one changes the experiment."""

import ast
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import resolve_name
from pathlib import Path

from blocknas.storage.atomic_files import compute_sha256


def _iter_imported_names(source_file: Path, package: str) -> Iterator[str]:
    """Parse the source, so that an import inside a function is found before any trial has executed it."""
    for node in ast.walk(ast.parse(source_file.read_bytes())):
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if package or not node.level:
                module_name = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{module_name}.{alias.name}" for alias in node.names)
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name))],
            ):
                yield name


def _is_library_directory(directory: Path) -> bool:
    is_standard_library = directory.is_relative_to(Path(sys.base_prefix, "lib"))
    return is_standard_library or directory.name in ("site-packages", "dist-packages")


def _find_module_file(module_name: str, search_directories: list[Path]) -> Path | None:
    for directory in search_directories:
        module_path = directory.joinpath(*module_name.split("."))
        for candidate in (module_path / "__init__.py", module_path.with_suffix(".py")):
            if candidate.is_file():
                return candidate
    return None


def compute_module_digests(space_file: Path) -> dict[str, str]:
    """Return the SHA-256 of each user module that `space_file` imports, directly or indirectly, by module name.

    Call this after the space has been loaded, because a space may add to `sys.path`.
    """
    directories = [Path(entry).resolve() for entry in [*sys.path, str(space_file.parent)]]
    user_directories = [directory for directory in directories if not _is_library_directory(directory)]
    digests: dict[str, str] = {}
    pending_names = list(_iter_imported_names(space_file, ""))
    while pending_names:
        name = pending_names.pop()
        top_level_name = name.partition(".")[0]
        if name in digests or top_level_name in ("", "blocknas", *sys.stdlib_module_names):
            continue
        parent_name = name.rpartition(".")[0]
        pending_names.append(parent_name)
        module_file = _find_module_file(name, user_directories)
        if module_file is None:
            continue
        digests[name] = compute_sha256(module_file.read_bytes())
        package = name if module_file.name == "__init__.py" else parent_name
        with suppress(SyntaxError, ImportError):  # the trial that imports the module reports the error
            pending_names += _iter_imported_names(module_file, package)
    return dict(sorted(digests.items()))
