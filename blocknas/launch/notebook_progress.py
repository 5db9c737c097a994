"""A progress bar for a notebook cell. It needs no widgets, and leaves no output in the saved notebook."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REFRESH_INTERVAL_SECONDS = 0.25

type ProgressCallback = Callable[[str, float], None]  # takes the description and the completed fraction


def is_in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@contextmanager
def show_notebook_progress_bar() -> Iterator[ProgressCallback]:
    from IPython.display import display

    start_time = time.monotonic()
    last_refresh_time = 0.0
    handle = display({"text/plain": "starting"}, raw=True, display_id=True)

    def update_bar(description: str, fraction: float) -> None:
        nonlocal last_refresh_time
        now = time.monotonic()
        if now - last_refresh_time <= _REFRESH_INTERVAL_SECONDS:
            return
        last_refresh_time = now
        elapsed_seconds = now - start_time
        text = f"{description}; {elapsed_seconds:.0f} s so far"
        if fraction:
            text += f", about {elapsed_seconds * (1 - fraction) / fraction:.0f} s left"
        markup = f'<progress value="{fraction:.3f}"></progress> {html.escape(text)}'
        handle.update({"text/html": markup, "text/plain": text}, raw=True)

    try:
        yield update_bar
    finally:
        handle.update({"text/plain": ""}, raw=True)
