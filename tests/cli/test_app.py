import typer
from typer.testing import CliRunner

import blocknas
from blocknas.cli.app import app
from blocknas.data.options import ImportOptions

COMMANDS = typer.main.get_command(app).commands


def invoke_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_each_command_has_a_public_function():
    function_names = {"import_data" if name == "import" else name for name in COMMANDS}
    assert function_names <= set(dir(blocknas))
    assert all(callable(getattr(blocknas, name)) for name in blocknas.__all__)


def test_import_command_has_each_import_option():
    actual = {parameter.name for parameter in COMMANDS["import"].params} - {"source", "store", "dry_run", "plot"}
    assert actual == ImportOptions.model_fields.keys() - {"facts", "model_input"}


def test_repeated_option_equals_comma_separated_option(data_file, tmp_path):
    invoke_command("import", data_file, tmp_path / "repeated.zarr", "--rename", "0=rest", "--rename", "1=task")
    invoke_command("import", data_file, tmp_path / "joined.zarr", "--rename", "0=rest,1=task")
    for name in ("repeated.zarr", "joined.zarr"):
        assert blocknas.info(tmp_path / name).classes == ["rest", "task"]


def test_dry_run_counts_fits_and_writes_nothing(data_file, tmp_path):
    output = invoke_command("run", "--data", data_file, "--out", tmp_path / "run", "--dry-run")
    assert "At most 186 fits" in output
    assert all(f"Expected {name}: about" in output for name in ("time", "memory", "disk space"))
    assert not (tmp_path / "run").exists()
