"""The database job: an unprivileged PostgreSQL server whose data lies in the run directory."""

import logging
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

from blocknas.errors import BlocknasError
from blocknas.storage.atomic_files import create_directory_atomically, write_file_atomically
from blocknas.storage.database import DATABASE_URL_VARIABLE, DATABASE_USER, ManagedPostgres, ServerAddress
from blocknas.storage.locks import acquire_lock
from blocknas.storage.run_directory import WorkDirectory
from blocknas.storage.serialization import read_record, write_record

log = logging.getLogger(__name__)

_MAX_SERVER_STARTS = 20
_SERVER_SETTINGS = {
    "listen_addresses": "*",  # workers connect from other nodes
    "unix_socket_directories": "",
    "max_connections": "300",
    "shared_buffers": "32MB",
    "dynamic_shared_memory_type": "mmap",  # leaves nothing in /dev/shm when the job is killed
}
_INITDB_OPTIONS = ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--wal-segsize=1"]


def find_postgres_bin_directory() -> Path:
    initdb_on_path = shutil.which("initdb")
    debian_initdbs = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not initdb_on_path and not debian_initdbs:
        raise BlocknasError(
            f"PostgreSQL is not installed here. Set cluster.image, or name a server in {DATABASE_URL_VARIABLE}."
        )
    return Path(initdb_on_path or debian_initdbs[-1]).resolve().parent


def build_postgres_command(program: str, *arguments: str | Path) -> list[str | Path]:
    # PostgreSQL refuses to run as root, so root is mapped to `nobody` in a user namespace.
    user_namespace = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    # --pdeathsig stops the server if its parent, which holds the database lock, is killed.
    return [*user_namespace, "setpriv", "--pdeathsig", "QUIT", find_postgres_bin_directory() / program, *arguments]


def _initialize_data_directory(server: ManagedPostgres) -> None:
    write_file_atomically(server.password_file, secrets.token_hex(24), mode=0o600)
    credentials: list[str | Path] = ["--username", DATABASE_USER, "--pwfile", server.password_file]
    with create_directory_atomically(server.data_directory) as data_directory:
        command = build_postgres_command("initdb", "--pgdata", data_directory, *credentials, *_INITDB_OPTIONS)
        process = subprocess.run(command, capture_output=True, text=True)
        if process.returncode:
            raise BlocknasError(f"initdb failed: {process.stderr.strip()}")
        (data_directory / "pg_hba.conf").write_text("host all all all scram-sha-256\n")


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def run_postgres_server(directory: WorkDirectory) -> None:
    """Run the server until this process is interrupted. A lock prevents a second server on the same data."""
    server = ManagedPostgres(directory.path)
    host = socket.gethostname()
    with acquire_lock(directory.get_lock_file("database")) as lock:
        server.directory.mkdir(mode=0o700, exist_ok=True)
        if not server.data_directory.exists():
            _initialize_data_directory(server)
        # PostgreSQL detects a stale postmaster.pid only if it was written on the same host.
        previous_address = read_record(server.address_file, ServerAddress)
        if previous_address and previous_address.host != host:
            (server.data_directory / "postmaster.pid").unlink(missing_ok=True)
        for _ in range(_MAX_SERVER_STARTS):
            address = ServerAddress(host=host, port=find_free_port())
            write_record(server.address_file, address)
            options = [f"--{name}={value}" for name, value in _SERVER_SETTINGS.items()]
            command = build_postgres_command(
                "postgres", "-D", server.data_directory, *options, f"--port={address.port}"
            )
            with subprocess.Popen(command) as process:
                try:
                    while process.poll() is None:
                        if lock.is_lost:
                            raise BlocknasError(f"Another job has taken over the lock on {server.directory}.")
                        time.sleep(0.2)
                finally:
                    # SIGQUIT stops the server without a checkpoint, which would write to another server's data.
                    process.send_signal(signal.SIGQUIT if lock.is_lost else signal.SIGINT)
                    process.wait()
            log.warning("PostgreSQL exited with code %d; restarting it.", process.returncode)
            time.sleep(2)
    raise BlocknasError(
        f"PostgreSQL exited {_MAX_SERVER_STARTS} times. If its data is corrupt, remove {server.directory}; "
        "the study is rebuilt from the run's records."
    )
