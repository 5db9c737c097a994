"""Printing to the console. Users' text is never parsed as markup, and its control characters are escaped."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

from blocknas.errors import escape_control_characters


def create_console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.size = (100_000, console.height)  # disables line wrapping in a log file
    return console


def print_line(text: object = "", stderr: bool = False) -> None:
    create_console(stderr).print(escape_control_characters(str(text)), soft_wrap=True)


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _format_cell(value: object) -> str:
    return escape_control_characters(str(value)).replace("\n", r"\n")


def print_table(rows: Iterable[Sequence[object]]) -> None:
    formatted_rows = [list(map(_format_cell, row)) for row in rows]
    columns = [Column(overflow="fold") for _ in formatted_rows[0]]
    table = Table.grid(*columns, padding=(0, 2))
    for row in formatted_rows:
        table.add_row(*row)
    console = create_console()
    with console.capture() as capture:
        console.print(table)
    print(*map(str.rstrip, capture.get().splitlines()), sep="\n", flush=True)
