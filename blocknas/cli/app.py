"""The `blocknas` command. Heavy imports are inside the functions, so that `--help` and `status` start quickly."""

import atexit
import gc
import io
import logging
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import blocknas
from blocknas.cli import analysis_commands, data_commands
from blocknas.cli.options import (
    DataOption,
    FreshOption,
    JobFileArgument,
    OutOption,
    RunDirectoryArgument,
    RunOrJobFileArgument,
    SetOption,
    SlurmOption,
    WorkersOption,
    parse_config_overrides,
)
from blocknas.config.memory_limit import check_import_fits, describe_memory_error
from blocknas.errors import BlocknasError, EscapingFormatter, escape_control_characters

_NUMPY_COMMANDS = ("import", "simulate", "info", "predict", "report", "audit", "compare")
_RESUMABLE_COMMANDS = ("run", "deploy", "permute", "repeat", "ablate")
_INTERRUPT_EXIT_CODE = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.add_typer(data_commands.app)
app.add_typer(analysis_commands.app)


def _print_version(enabled: bool) -> None:
    if enabled:
        print(f"blocknas {blocknas.__version__}")
        raise typer.Exit


@app.callback()
def _prepare_command(
    context: typer.Context,
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Search neural architectures for signals, and report a leave-one-subject-out accuracy free of leaks."""
    if context.invoked_subcommand in _NUMPY_COMMANDS:
        check_import_fits("numpy", "scipy.special")


@app.command()
def run(
    job: JobFileArgument = None,
    data: DataOption = None,
    out: OutOption = None,
    settings: SetOption = None,
    workers: WorkersOption = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Validate the job, count its fits and estimate its time and size.")
    ] = False,
    fresh: FreshOption = False,
) -> None:
    """Run a job on this machine, or resume it."""
    from blocknas.cli import output

    overrides = parse_config_overrides(settings, data=data, out=out)
    if dry_run:
        output.print_runtime_estimate(blocknas.dry_run(job=job, workers=workers, fresh=fresh, **overrides))
    else:
        output.print_result(blocknas.run(job=job, workers=workers, fresh=fresh, **overrides))


@app.command()
def submit(
    job: JobFileArgument = None,
    data: DataOption = None,
    out: OutOption = None,
    settings: SetOption = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Validate the job, and print its batch scripts.")] = False,
    fresh: FreshOption = False,
) -> None:
    """Submit a job to Slurm, or submit its remaining work."""
    from blocknas.cli import output

    overrides = parse_config_overrides(settings, data=data, out=out)
    output.print_submission(blocknas.submit(job, dry_run=dry_run, fresh=fresh, **overrides))


@app.command()
def status(run: RunOrJobFileArgument) -> None:
    """Show a run's progress and the causes of its failures."""
    from blocknas.cli import status_output

    status_output.print_status(blocknas.status(run))


@app.command()
def cancel(run: RunOrJobFileArgument) -> None:
    """Cancel a run's Slurm jobs. Finished work is kept."""
    print(f"Cancelled {blocknas.cancel(run)} job(s). `submit` resumes the run.")


@app.command()
def doctor(
    job: JobFileArgument = None,
    settings: SetOption = None,
    wait: Annotated[float, Option(help="Timeout for the probe job, in minutes.")] = 15,
) -> None:
    """Check Slurm, the image, the database and the GPU."""
    from blocknas.cli import output

    checks = blocknas.doctor(job, wait=wait, **parse_config_overrides(settings))
    output.print_checks(checks)
    if any(check.passed is False for check in checks):
        raise typer.Exit(1)


@app.command()
def report(
    run: RunDirectoryArgument,
    studies: Annotated[bool, Option("--studies", help="Also write study.db, for optuna-dashboard.")] = False,
) -> None:
    """Regenerate the tables and report of a finished or partial run."""
    from blocknas.cli import output

    output.print_result(blocknas.report(run, studies))


@app.command()
def audit(
    run: RunDirectoryArgument,
    canary: Annotated[
        str | None, Option(metavar="SUBJECT", help="Also retrain with this subject's data scrambled.")
    ] = None,
) -> None:
    """Check that no test subject influenced the model that scores it."""
    from blocknas.cli import output

    audit_result = blocknas.audit(run, canary)
    output.print_audit_result(audit_result)
    if not audit_result.passed or audit_result.missing_subject_count:
        raise typer.Exit(1)


@app.command()
def compare(
    run: RunDirectoryArgument,
    others: Annotated[list[Path], Argument(metavar="OTHER...", help="Runs, or CSV files with a score per subject.")],
    metric: Annotated[
        str | None, Option(help="The metric to compare. [default: the run's, or else one that the tables have]")
    ] = None,
) -> None:
    """Compare a run with others, paired by subject."""
    from blocknas.cli import output

    output.print_comparisons(blocknas.compare(run, *others, metric=metric))


@app.command()
def deploy(
    run: RunDirectoryArgument,
    settings: SetOption = None,
    workers: WorkersOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Search and fit on all subjects, and write RUN/model."""
    from blocknas.cli import output

    overrides = parse_config_overrides(settings)
    if slurm:
        output.print_submission(blocknas.deploy(run, slurm=True, **overrides))
    else:
        output.print_model_summary(blocknas.deploy(run, workers=workers, **overrides))


def _skip_last_collections() -> None:
    """They would traverse the objects of every library. Without them, triton would print its objects as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(_skip_last_collections)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may have characters that the locale cannot encode
    logging.basicConfig()
    logging.root.handlers[0].setFormatter(EscapingFormatter())
    logging.getLogger("blocknas").setLevel(logging.INFO)
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # `docker stop` and `kill` get the same cleanup as Ctrl-C
        signal.signal(signal_number, signal.default_int_handler)
    try:
        app(prog_name="blocknas")
    except BlocknasError as error:
        sys.exit(f"Error: {error}")
    except Exception as error:
        message = describe_memory_error(error)
        if message is None and isinstance(error, OSError):
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        if message is None:
            raise
        sys.exit(escape_control_characters(f"Error: {message}"))
    except SystemExit as error:
        if error.code == _INTERRUPT_EXIT_CODE and sys.argv[1] in _RESUMABLE_COMMANDS:
            print("Stopped. Finished work is kept, and the same command resumes the run.", file=sys.stderr)
        raise
