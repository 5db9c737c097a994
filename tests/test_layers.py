"""Imports run one way, and the login node's commands load no numerical library."""

import ast
import graphlib
import subprocess
import sys
from collections import Counter

from helpers import PROJECT_ROOT

import blocknas

PACKAGE = PROJECT_ROOT / "blocknas"
# A layer may import only itself and the layers after it.
LAYERS = [
    "cli",
    "api",
    "launch",
    "analyses",
    "inference",
    "results",
    "search",
    "models",
    "training",
    "data",
    "storage",
    "config",
    "protocol",
    "metrics",
    "errors",
]
LOGIN_NODE_MODULES = [
    "blocknas.cli.app",
    "blocknas.cli.status_output",
    "blocknas.api.analyses",
    "blocknas.api.cluster",
    "blocknas.api.runs",
    "blocknas.launch.doctor.site_check",
    "blocknas.launch.slurm.submission",
    "blocknas.launch.slurm.submit_analysis",
]


def iter_imports(path):
    """Yield the dotted name of everything that the file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def collect_layer_imports(layer):
    paths = [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/**/*.py")]
    assert paths, f"{layer} has no modules"
    return [(path, name) for path in paths for name in iter_imports(path)]


def test_every_top_level_module_is_a_layer():
    names = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("[!_]*.py")}
    assert names == set(LAYERS)


def test_no_layer_shares_a_name_with_a_public_function():
    assert set(LAYERS).isdisjoint(blocknas.__all__)


def test_imports_run_one_way():
    for index, layer in enumerate(LAYERS):
        for path, name in collect_layer_imports(layer):
            package, *submodules = name.split(".")
            if package == "blocknas" and submodules != ["__version__"]:
                imported_layer = submodules[0] if submodules else "api"  # `blocknas` itself exports the API
                assert imported_layer in LAYERS[index:], f"{path} imports {name}"


def test_data_imports_neither_torch_nor_the_run_directory():
    forbidden = ("torch", "blocknas.storage.run_directory", "blocknas.storage.records", "blocknas.storage.database")
    for path, name in collect_layer_imports("data"):
        assert not name.startswith(forbidden), f"{path} imports {name}"


def test_training_imports_only_torch_and_numpy():
    allowed = {"torch", "numpy", *sys.stdlib_module_names}
    for path, name in collect_layer_imports("training"):
        assert name.partition(".")[0] in allowed or name.startswith("blocknas.training."), f"{path} imports {name}"


def test_the_import_graph_has_no_cycle():
    paths = {".".join(path.relative_to(PROJECT_ROOT).with_suffix("").parts): path for path in PACKAGE.rglob("[!_]*.py")}
    graph = {
        module: {known for name in iter_imports(path) for known in (name, name.rpartition(".")[0]) if known in paths}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(paths)


def test_the_login_nodes_commands_need_no_numerical_library():
    code = f"import sys, {', '.join(LOGIN_NODE_MODULES)}; print(*sys.modules)"
    loaded_modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "torch", "optuna", "zarr"}.intersection(loaded_modules)


def test_no_two_classes_share_a_name():
    name_counts = Counter(
        node.name
        for path in PACKAGE.rglob("*.py")
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_")
    )
    assert [name for name, count in name_counts.items() if count > 1] == []
