"""Retries and the timeout for a study database that is unavailable."""

import logging
import time

from blocknas.storage.atomic_files import read_file, write_file_atomically
from blocknas.storage.database import DatabaseUnavailableError, get_outage_file
from blocknas.storage.run_directory import RunDirectory

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY_SECONDS = 0.25
_MAX_RETRY_DELAY_SECONDS = 10


class OutageTracker:
    """Tracks how long a worker has known the database to be unavailable.

    The outage file passes the error to the workers that have not tried to connect.
    """

    def __init__(self, run: RunDirectory) -> None:
        self._outage_file = get_outage_file(run)
        self._timeout_seconds = 60 * run.config.cluster.database_wait_minutes
        self._start_time: float | None = None
        self.next_retry_time = 0.0  # of `time.monotonic`

    def record_success(self) -> None:
        self._outage_file.unlink(missing_ok=True)
        self._start_time = None

    def record_failure(self, error: DatabaseUnavailableError) -> None:
        log.warning("Waiting for the database: %s", error)
        write_file_atomically(self._outage_file, str(error))
        delay = _MIN_RETRY_DELAY_SECONDS + self._measure_duration() / 2
        self.next_retry_time = time.monotonic() + min(delay, _MAX_RETRY_DELAY_SECONDS)

    def check_timeout(self) -> None:
        """Raise if the outage has lasted longer than `cluster.database_wait_minutes`. Only idle workers call this."""
        try:
            cause = read_file(self._outage_file).decode()
        except FileNotFoundError:
            self._start_time = None
            return
        if self._measure_duration() > self._timeout_seconds:
            raise DatabaseUnavailableError(
                f"The database was unavailable for longer than cluster.database_wait_minutes: {cause}"
            )

    def _measure_duration(self) -> float:
        if self._start_time is None:
            self._start_time = time.monotonic()
        return time.monotonic() - self._start_time
