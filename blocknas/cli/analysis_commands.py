"""The commands that repeat the whole protocol on variants of a finished run."""

from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer import Option

import blocknas
from blocknas.cli.options import RunDirectoryArgument, SetOption, SlurmOption, WorkersOption, parse_config_overrides

app = typer.Typer()

DrawsOption = Annotated[int, Option(help="Number of permutations. The smallest p value is 1 / (draws + 1).")]
SeedsOption = Annotated[int, Option(help="Number of seeds in addition to the run's seed.")]
GroupOption = Annotated[
    list[str] | None, Option(metavar="[NAME=]A,B", help="Channels to exclude together. May be repeated.")
]


def _run_and_print(analysis: Callable[..., Any], *arguments: Any, settings: list[str] | None, **options: Any) -> None:
    from blocknas.cli import output

    result = analysis(*arguments, **options, **parse_config_overrides(settings))
    if isinstance(result, blocknas.Result):
        output.print_result(result)
    else:
        output.print_submission(result)


@app.command()
def permute(
    run: RunDirectoryArgument,
    draws: DrawsOption = 100,
    settings: SetOption = None,
    workers: WorkersOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Test against chance, by repeating the protocol on permuted labels."""
    _run_and_print(blocknas.permute, run, draws, settings=settings, workers=workers, slurm=slurm)


@app.command()
def repeat(
    run: RunDirectoryArgument,
    seeds: SeedsOption = 4,
    settings: SetOption = None,
    workers: WorkersOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Repeat the protocol with other seeds."""
    _run_and_print(blocknas.repeat, run, seeds, settings=settings, workers=workers, slurm=slurm)


@app.command()
def ablate(
    run: RunDirectoryArgument,
    group: GroupOption = None,
    settings: SetOption = None,
    workers: WorkersOption = None,
    slurm: SlurmOption = False,
) -> None:
    """Repeat the protocol without each channel or channel group."""
    groups = {}
    for text in group or ():
        title, _, channels = text.rpartition("=")
        groups[title or channels] = channels.split(",")
    _run_and_print(blocknas.ablate, run, groups, settings=settings, workers=workers, slurm=slurm)
