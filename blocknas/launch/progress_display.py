"""Displaying progress: a live bar on a terminal or in a notebook, and plain lines in a log file."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from rich.progress import BarColumn, Progress, ProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from blocknas.launch.notebook_progress import ProgressCallback, is_in_notebook, show_notebook_progress_bar
from blocknas.launch.terminal import create_console
from blocknas.results.progress import get_progress
from blocknas.storage.run_directory import BlockDirectory, RunDirectory

_MIN_SCAN_INTERVAL_SECONDS = 0.5
_LOG_INTERVAL_SECONDS = 10.0


@contextmanager
def _show_terminal_progress_bar(enabled: bool) -> Iterator[ProgressCallback]:
    console = create_console(stderr=True)
    columns: list[ProgressColumn | str] = [BarColumn(bar_width=24)] if console.is_terminal else []
    columns += [TextColumn("{task.description}", markup=False), TimeElapsedColumn(), "so far,"]
    columns += [TimeRemainingColumn(), "left"]
    last_log_time = time.monotonic()
    last_logged_description = ""
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not (enabled and console.is_terminal),
        speed_estimate_period=math.inf,  # one fit can take hours
    ) as progress:
        task_id = progress.add_task("starting", total=1)

        def update_bar(description: str, fraction: float) -> None:
            nonlocal last_log_time, last_logged_description
            progress.update(task_id, description=description, completed=fraction)
            if not enabled or console.is_terminal:
                return
            if description != last_logged_description and time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                last_logged_description = description
                console.print(progress.get_renderable())

        yield update_bar


def _show_progress_bar(enabled: bool) -> AbstractContextManager[ProgressCallback]:
    if enabled and is_in_notebook():
        return show_notebook_progress_bar()
    return _show_terminal_progress_bar(enabled)


@contextmanager
def track_item_progress(item_type: str, total_count: int, enabled: bool) -> Iterator[Callable[[], None]]:
    """Yield a function to call once for each finished item."""
    finished_count = 0

    def advance_progress() -> None:
        nonlocal finished_count
        finished_count += 1
        update_bar(f"{item_type} {finished_count}/{total_count}", finished_count / max(total_count, 1))

    with _show_progress_bar(enabled) as update_bar:
        yield advance_progress


@contextmanager
def track_run_progress(
    run: RunDirectory, blocks: Sequence[BlockDirectory], enabled: bool
) -> Iterator[Callable[[], None]]:
    """Yield a function that scans `blocks` and refreshes the display. It limits its own rate."""
    next_scan_time = 0.0
    initial_fraction = get_progress(run, blocks).completed_fraction

    def refresh_progress() -> None:
        nonlocal next_scan_time
        scan_start_time = time.monotonic()
        if not enabled or scan_start_time < next_scan_time:
            return
        progress = get_progress(run, blocks)
        description = f"final fits {progress.finished_refit_count}/{progress.total_refit_count}"
        if progress.total_trial_count:
            description = f"trials {progress.finished_trial_count}/{progress.total_trial_count}, {description}"
        # Work that was finished before a resume is excluded, because it would inflate the estimated speed.
        fraction = (progress.completed_fraction - initial_fraction) / (1 - initial_fraction or 1)
        update_bar(description, fraction)
        # Scanning takes at most 5% of the time, whatever the number of blocks.
        scan_seconds = time.monotonic() - scan_start_time
        next_scan_time = scan_start_time + max(_MIN_SCAN_INTERVAL_SECONDS, 20 * scan_seconds)

    with _show_progress_bar(enabled) as update_bar:
        yield refresh_progress
