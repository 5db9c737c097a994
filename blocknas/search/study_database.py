"""Short sessions on the study database. Between its sessions, a worker holds no connection."""

import errno
import fcntl
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

import sqlalchemy
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, InMemoryStorage, RDBStorage

from blocknas.errors import BlocknasError
from blocknas.protocol import derive_seed
from blocknas.storage.database import (
    DatabaseUnavailableError,
    ManagedPostgres,
    get_configured_database_url,
    get_study_name,
)
from blocknas.storage.locks import acquire_lock
from blocknas.storage.run_directory import BlockDirectory, RunDirectory

# Per run. A worker's first session uses two connections, and each later session uses one.
MAX_CONCURRENT_SESSIONS = 8

_SCHEMA_LOCK_KEY = 0x626C6F636B6E6173  # "blocknas" in ASCII
_DATABASE_ERRORS = (sqlalchemy.exc.DBAPIError, StorageInternalError, DatabaseUnavailableError)
_SQLITE_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

# With these settings, both the server and the client close the connection to an unresponsive host within a minute.
_DEFAULT_SERVER_OPTIONS = "-c lock_timeout=60s -c tcp_keepalives_idle=20 -c tcp_keepalives_interval=3"
_DEFAULT_CONNECT_ARGUMENTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 30_000,
}


def _get_driver_error(error: BaseException) -> BaseException:
    """Remove the wrappers of Optuna and SQLAlchemy, whose messages quote the SQL statement."""
    if isinstance(error, StorageInternalError) and error.__cause__:
        return _get_driver_error(error.__cause__)
    if isinstance(error, sqlalchemy.exc.StatementError) and error.orig:
        return _get_driver_error(error.orig)
    return error


def _format_driver_error(error: BaseException) -> str:
    return str(_get_driver_error(error)).strip().partition("\n")[0]


def build_connect_arguments(url: sqlalchemy.URL) -> dict[str, str | int]:
    """Return the libpq parameters to pass beside `url`. Those in its query override the defaults."""
    arguments = {name: value for name, value in _DEFAULT_CONNECT_ARGUMENTS.items() if name not in url.query}
    # The last setting of an option applies. Optuna compares naive timestamps, so all sessions must use one time zone.
    options = [_DEFAULT_SERVER_OPTIONS, *url.normalized_query.get("options", ()), "-c timezone=UTC"]
    return {**arguments, "options": " ".join(options)}


def open_postgres_storage(url: str) -> RDBStorage:
    """Create Optuna's tables if they are missing, and return a storage that holds no connection yet."""
    parsed_url = sqlalchemy.make_url(url).set(drivername="postgresql+psycopg2")
    connect_arguments = build_connect_arguments(parsed_url)
    lock_engine = sqlalchemy.create_engine(parsed_url, poolclass=sqlalchemy.NullPool, connect_args=connect_arguments)
    with lock_engine.begin() as connection:
        # Without this lock, workers that open an empty database would race to create its tables.
        connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_xact_lock(_SCHEMA_LOCK_KEY)))
        engine_kwargs = {"poolclass": sqlalchemy.StaticPool, "connect_args": connect_arguments}
        storage = RDBStorage(parsed_url.render_as_string(hide_password=False), engine_kwargs)
    storage.engine.dispose()
    return storage


def check_server_connection(url: str) -> None:
    try:
        open_postgres_storage(url)
    except _DATABASE_ERRORS as error:
        raise DatabaseUnavailableError(f"The database cannot be used: {_format_driver_error(error)}") from None


def _supports_file_locks(directory: Path) -> bool:
    with tempfile.TemporaryFile(dir=directory) as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def _open_sqlite_storage(path: Path) -> RDBStorage:
    uri = f"file:{quote(str(path))}"
    if not _supports_file_locks(path.parent):
        # A lease serialises the workers' sessions, so SQLite's locks matter only to readers such as a dashboard.
        uri += "?nolock=1"
    engine_kwargs = {"creator": lambda: sqlite3.connect(uri, uri=True, timeout=60), "poolclass": sqlalchemy.StaticPool}
    return RDBStorage("sqlite://", engine_kwargs)


class StudyDatabase:
    """The database of a run's studies: the server in `BLOCKNAS_DATABASE_URL`, or else the run's SQLite file.

    `use_managed_server` selects the run's own PostgreSQL server, and `use_sqlite` ignores the environment variable.
    """

    def __init__(self, run: RunDirectory, use_managed_server: bool = False, use_sqlite: bool = False) -> None:
        self._run = run
        self._use_managed_server = use_managed_server
        self._configured_url = None if use_sqlite else get_configured_database_url()
        self.sqlite_file = run.path / "study.db"
        self.is_shared = self._configured_url is not None  # other run directories may work on the same studies
        self._is_postgres = use_managed_server or self.is_shared
        self._storage: RDBStorage | None = None

    def _open_storage(self) -> RDBStorage:
        if self._use_managed_server:
            return open_postgres_storage(ManagedPostgres(self._run.path).get_url())
        if self._configured_url:
            return open_postgres_storage(self._configured_url)
        return _open_sqlite_storage(self.sqlite_file)

    def _get_session_lock_file(self, block: BlockDirectory) -> Path:
        if not self._is_postgres:
            return self._run.get_lock_file("study")
        block_index = block.id if isinstance(block.id, int) else 0
        return self._run.get_lock_file(f"study-{block_index % MAX_CONCURRENT_SESSIONS}")

    def _lock_study(self, storage: RDBStorage, block: BlockDirectory) -> None:
        """Exclude other run directories with an advisory lock, which PostgreSQL releases when the connection closes."""
        lock_key = derive_seed(0, get_study_name(self._run, block.id))
        with storage.engine.begin() as connection:
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_advisory_lock(lock_key)))

    @contextmanager
    def open_session(self, block: BlockDirectory) -> Iterator[BaseStorage]:
        """Yield the storage, with exclusive access to the block's study. A `DatabaseUnavailableError` is retryable."""
        with acquire_lock(self._get_session_lock_file(block)):
            try:
                if self._storage is None:
                    self._storage = self._open_storage()
                try:
                    if self._is_postgres:
                        self._lock_study(self._storage, block)
                    yield self._storage
                finally:
                    self._storage.engine.dispose()
            except _DATABASE_ERRORS as error:
                self._storage = None  # the server may restart on another node
                raise self._handle_error(error) from None

    def _handle_error(self, error: Exception) -> BlocknasError:
        """Return the error to raise. A corrupt SQLite file is renamed, so that the next session creates a new one."""
        if self._is_postgres:
            return DatabaseUnavailableError(_format_driver_error(error))
        primary_code = getattr(_get_driver_error(error), "sqlite_errorcode", 0) & 0xFF
        if primary_code in _SQLITE_CORRUPTION_CODES:
            self.sqlite_file.replace(self.sqlite_file.with_suffix(".db.damaged"))
            return DatabaseUnavailableError(f"{self.sqlite_file} is corrupt, and is rebuilt from the run directory")
        return BlocknasError(f"{self.sqlite_file} cannot be used: {_format_driver_error(error)}.")


class InMemoryStudyDatabase(StudyDatabase):
    """Studies that end with the process, for a run that has one worker and whose studies nobody will open.

    An interrupted run loses nothing, because its studies are rebuilt from its directory.
    """

    def __init__(self, run: RunDirectory) -> None:
        super().__init__(run, use_sqlite=True)
        self._memory_storage = InMemoryStorage()

    @contextmanager
    def open_session(self, block: BlockDirectory) -> Iterator[BaseStorage]:
        yield self._memory_storage
