"""The address of a run's study database, the names of its Optuna studies, and the cause of an outage."""

import json
import os
import socket
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from blocknas.errors import BlocknasError
from blocknas.storage.atomic_files import compute_sha256, read_file
from blocknas.storage.run_directory import RunDirectory, WorkDirectory
from blocknas.storage.serialization import Record, read_record

DATABASE_URL_VARIABLE = "BLOCKNAS_DATABASE_URL"
DATABASE_USER = "blocknas"


class DatabaseUnavailableError(BlocknasError):
    pass


class ServerAddress(Record):
    host: str
    port: int


class ManagedPostgres:
    """The files of the PostgreSQL server that a run starts for itself."""

    def __init__(self, run_path: Path) -> None:
        self.directory = run_path / "database"
        self.data_directory = self.directory / "data"
        self.password_file = self.directory / "password"
        self.address_file = self.directory / "address.json"

    def get_url(self) -> str:
        address = read_record(self.address_file, ServerAddress)
        if address is None:
            raise DatabaseUnavailableError("the run's database job is not running")
        password = self.password_file.read_text()
        return f"postgresql://{DATABASE_USER}:{password}@{address.host}:{address.port}/postgres"


def _is_malformed_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.netloc.count("@") > 1 or parts.port == 0
    except ValueError:
        return True


def get_configured_database_url() -> str | None:
    url = os.environ.get(DATABASE_URL_VARIABLE)
    if not url:
        return None
    if not url.startswith(("postgresql://", "postgres://", "postgresql+psycopg2://")):
        raise BlocknasError(f"{DATABASE_URL_VARIABLE} must look like postgresql://USER:PASSWORD@HOST:PORT/DATABASE.")
    if _is_malformed_url(url):
        # The driver would parse a part of the password as the host, and print it in its errors.
        raise BlocknasError(f"{DATABASE_URL_VARIABLE} is malformed. Percent-encode @, /, ? and # in the password.")
    return url


def get_study_name(run: RunDirectory, block_id: object) -> str:
    """Hash all inputs that determine a trial's result, so that equal jobs share a study from any run directory."""
    space = run.config.search.space
    space_function = space.split(":")[-1] if space else None
    hashed_inputs = [
        run.config.get_result_settings() | {"search.trials": None, "search.space": space_function},
        [run.manifest.space_digest, run.manifest.space_modules],
        [(subject, info.model_dump()) for subject, info in run.data_info.subjects.items()],
        run.data_info.model_dump(exclude={"subjects", "class_names", "layout", "import_options", "fingerprint"}),
    ]
    digest = compute_sha256(json.dumps(hashed_inputs, sort_keys=True).encode())
    return f"{digest[:16]}-block-{block_id}"


def get_outage_file(directory: WorkDirectory) -> Path:
    """Return the file in which workers record the cause while they cannot reach the database."""
    return directory.get_lock_file("database.outage")


def get_outage_reason(run: RunDirectory, has_active_workers: bool) -> str | None:
    """Return the cause that the workers have recorded, or else the error of a TCP connection to the user's server."""
    if has_active_workers:
        with suppress(FileNotFoundError):
            return read_file(get_outage_file(run)).decode()
    url = urlsplit(get_configured_database_url() or "")
    has_several_hosts = "," in url.netloc
    if not url.hostname or has_several_hosts:
        return None
    try:
        socket.create_connection((url.hostname, url.port or 5432), timeout=1).close()
    except OSError as error:
        return f"{url.hostname} does not answer this machine ({error.strerror or error})"
    return None
