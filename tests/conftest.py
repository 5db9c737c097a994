import shutil
import subprocess
from contextlib import nullcontext

import pytest
from cuda_emulation import CUDA, emulate_cuda
from helpers import QUICK_SETTINGS, REQUIRES_GPU, make_dataset, save_npz

import blocknas
from blocknas.launch.slurm import postgres
from blocknas.training.device import configure_device


@pytest.fixture(autouse=True)
def _unset_database_url(monkeypatch):
    monkeypatch.delenv("BLOCKNAS_DATABASE_URL", raising=False)


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    return save_npz(tmp_path_factory.mktemp("data") / "cohort.npz", make_dataset())


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory, data_file):
    """An uninterrupted run by one worker. Tests that modify it use `run_copy`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BLOCKNAS_DATABASE_URL", raising=False)
        return blocknas.run(data_file, out=tmp_path_factory.mktemp("finished") / "run", workers=1, **QUICK_SETTINGS)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=REQUIRES_GPU)])
def cuda_device(request):
    with emulate_cuda() if request.param == "emulated" else nullcontext():
        yield configure_device(CUDA.index)


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run.path, tmp_path / "copy")


@pytest.fixture
def postgres_server(tmp_path):
    """A PostgreSQL server on loopback, as a function that passes its arguments to pg_ctl."""
    try:
        postgres.find_postgres_bin_directory()
    except blocknas.BlocknasError:
        pytest.skip("PostgreSQL is not installed")
    port = postgres.find_free_port()
    data_directory = tmp_path / "server"
    (tmp_path / "password").write_text("se$cret")
    subprocess.run(
        postgres.build_postgres_command(
            "initdb", "-D", data_directory, "-U", "me", "-A", "scram-sha-256", "-N", "--pwfile", tmp_path / "password"
        ),
        check=True,
    )

    def run_pg_ctl(*arguments):
        options = f"-h 127.0.0.1 -p {port} -k '' -c timezone=Asia/Tokyo"
        subprocess.run(
            postgres.build_postgres_command(
                "pg_ctl", "-D", data_directory, "-l", tmp_path / "log", "-o", options, *arguments
            ),
            check=True,
        )

    run_pg_ctl.port = port
    run_pg_ctl("start")
    yield run_pg_ctl
    run_pg_ctl("stop")


@pytest.fixture
def postgres_url(postgres_server):
    return f"postgresql://me:se$cret@127.0.0.1:{postgres_server.port}/postgres"
