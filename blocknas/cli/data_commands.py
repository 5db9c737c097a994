"""The commands that create, describe and predict data."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import blocknas
from blocknas.cli.import_options import add_import_options, join_repeated_options

app = typer.Typer()

PlotOption = Annotated[Path | None, Option(help="Plot a few windows per class to this .png, .pdf or .svg file.")]
# The model determines these options, or they only concern the validation of training data.
_TRAINING_ONLY_OPTIONS = ("ids", "same", "allow_shared", "window", "exclude", "band", "notch", "centre")


@app.command("import")
@add_import_options()
def import_data(
    source: Annotated[Path, Argument(metavar="SOURCE", help="A file or directory.")],
    store: Annotated[Path | None, Argument(metavar="STORE.zarr", help="The store to create.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Read and validate the data without writing a store.")] = False,
    plot: PlotOption = None,
    **options: Any,
) -> None:
    """Create a store from arrays, tables, EEG files, WFDB records, wristband exports, BioVid or PainMonit."""
    from blocknas.cli.data_output import print_store_info

    options = join_repeated_options(options)
    if dry_run:
        store_info = blocknas.preview(source, plot=plot, progress=True, **options)
        print_store_info(store_info, "none, since this is a dry run", plot)
    elif store is None:
        raise typer.BadParameter("Name the store to create, or pass --dry-run.", param_hint="STORE.zarr")
    else:
        store_path = blocknas.import_data(source, store, plot=plot, progress=True, **options)
        print_store_info(blocknas.info(store_path, verify=False), store_path, plot)


@app.command()
def simulate(
    store: Annotated[Path, Argument(metavar="STORE.zarr", help="The store to create.")],
    subjects: Annotated[int, Option(help="Number of subjects.")] = 87,
    windows: Annotated[int, Option(help="Number of windows per subject.")] = 40,
    length: Annotated[int, Option(help="Window length in samples.")] = 1152,
    classes: Annotated[int, Option(help="Number of classes, from 2 to 5.")] = 2,
    seed: Annotated[int, Option(help="Seed of the random number generator.")] = 0,
) -> None:
    """Create a store of simulated subjects with BioVid's channels."""
    from blocknas.cli.data_output import print_store_info

    store_path = blocknas.simulate(
        store, subjects=subjects, windows=windows, length=length, classes=classes, seed=seed, progress=True
    )
    print_store_info(blocknas.info(store_path, verify=False), store_path, show_subjects=False)


@app.command()
def info(
    store: Annotated[Path, Argument(metavar="STORE.zarr", help="The store to describe.")], plot: PlotOption = None
) -> None:
    """Describe a store, and verify its checksums."""
    from blocknas.cli.data_output import print_store_info

    print_store_info(blocknas.info(store, plot=plot), store, plot, verified=True)


@app.command()
@add_import_options(excluded=_TRAINING_ONLY_OPTIONS)
def predict(
    model: Annotated[Path, Argument(metavar="MODEL", help="RUN/model, written by `deploy`.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A store, or anything that `import` reads.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="The output file.")],
    allow_unusual: Annotated[
        bool, Option("--allow-unusual", help="Accept data that appears to be in other units.")
    ] = False,
    **options: Any,
) -> None:
    """Apply a deployed model to new data, which is read and preprocessed as the training data was."""
    from blocknas.cli.data_output import print_prediction_summary

    table = blocknas.predict(model, data, out=out, allow_unusual=allow_unusual, **join_repeated_options(options))
    print_prediction_summary(table, out)
