"""Many workers on one study of a PostgreSQL server with default settings: its connections, and their waiting.

    python benchmarks/many_workers.py [--workers 200] [--batches 1] [--seconds 120]

The workers are real, but forked from one process so that they share its memory, and their fits only sleep.
"""

import argparse
import gc
import json
import multiprocessing
import os
import subprocess
import tempfile
import time
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import psycopg2
import torch

import blocknas
from blocknas.config.job_file import make_config
from blocknas.launch.prepare import lock_run_directory, prepare_run_directory
from blocknas.launch.slurm import postgres
from blocknas.search.fitter import FitResult, ModelFitter
from blocknas.search.study_database import StudyDatabase, open_postgres_storage
from blocknas.search.worker import Worker
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.database import DATABASE_URL_VARIABLE
from blocknas.storage.records import FitRecord
from blocknas.training.scheduler import YieldReason

FOLD_COUNT = 2
TOTALS = {"fitting": 0.0, "database": 0.0, "fits": 0}


def create_mock_fit(seconds):
    def fit(self, slot, fit_key, params, epochs, subjects, validation, **_):
        start_time = time.monotonic()
        rng = np.random.default_rng(self.derive_fit_seed(fit_key))
        while time.monotonic() - start_time < seconds:
            time.sleep(min(2, seconds))
            yield YieldReason.TIME_SLICE_EXPIRED
        TOTALS["fitting"] += time.monotonic() - start_time
        TOTALS["fits"] += 1
        counts = dict.fromkeys(("seed", "parameters", "epochs", "best_epoch", "trained_windows", "seconds"), 1)
        fields = {"hopeless": False, "finished": datetime.now(UTC), "hardware": "none", "step": "plain", "read": {}}
        curves = {"losses": [], "validation_curve": [0.5], "by_subject": {name: rng.random() for name in validation}}
        record = FitRecord(
            **fit_key.to_record_fields(), **counts, **fields, **curves, started_from=None, weights=compute_sha256(b"")
        )
        window_count = sum(self.run.data_info.subjects[name].score_windows for name in validation)
        return FitResult(record, None, b"", torch.from_numpy(rng.standard_normal((window_count, 2), np.float32)))

    return fit


def add_timer(open_session):
    @contextmanager
    def open_timed_session(self, block):
        start_time = time.monotonic()
        with open_session(self, block) as storage:
            yield storage
        TOTALS["database"] += time.monotonic() - start_time

    return open_timed_session


def run_worker(run, worker, index, barrier):
    barrier.wait()
    start_time = time.monotonic()
    worker._name = f"worker-{index}"
    worker.run_tasks(run.blocks[:1], [])
    (run.path / f"{index}.times").write_text(
        json.dumps(TOTALS | {"all": time.monotonic() - start_time, "cpu": time.process_time()})
    )


@contextmanager
def run_server(directory):
    port = postgres.find_free_port()
    subprocess.run(
        postgres.build_postgres_command("initdb", "-D", directory, "-U", "me", "-A", "trust"),
        check=True,
        capture_output=True,
    )
    command = postgres.build_postgres_command("postgres", "-D", directory, "-h", "127.0.0.1", "-p", str(port), "-k", "")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        time.sleep(3)
        try:
            yield f"postgresql://me@127.0.0.1:{port}/postgres"
        finally:
            process.send_signal(2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("workers", 200), ("batches", 1), ("seconds", 120)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.set_num_threads(1)
    ModelFitter.fit = create_mock_fit(options.seconds)
    StudyDatabase.open_session = add_timer(StudyDatabase.open_session)
    with tempfile.TemporaryDirectory() as name, run_server(Path(name, "server")) as url:
        os.environ[DATABASE_URL_VARIABLE] = url
        open_postgres_storage(url)
        store = blocknas.simulate(Path(name, "data.zarr"), subjects=20, length=128)
        run_directory = Path(name, "run")
        search = {"trials": options.workers * options.batches, "parallel": options.workers, "families": "compact"}
        with lock_run_directory(run_directory):
            run = prepare_run_directory(
                make_config({"data": store, "out": run_directory, "search": search, "protocol.inner_folds": FOLD_COUNT})
            )
        worker = Worker(run, torch.device("cpu"), "", False, None)
        context = multiprocessing.get_context("fork")
        _ = worker._scheduler, worker._fitter.space.initial_trials
        gc.freeze()
        barrier = context.Barrier(options.workers)
        children = [
            context.Process(target=run_worker, args=(run, worker, index, barrier)) for index in range(options.workers)
        ]
        for child in children:
            child.start()
        observer = psycopg2.connect(url)
        max_connection_count = 0
        observer.autocommit = True
        with observer.cursor() as cursor:
            while any(child.is_alive() for child in children):
                cursor.execute("SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'")
                max_connection_count = max(max_connection_count, cursor.fetchone()[0])
                time.sleep(0.05)
            cursor.execute("SELECT current_setting('max_connections')")
            (limit,) = cursor.fetchone()
        observer.close()
        times = [json.loads(path.read_text()) for path in run_directory.glob("*.times")]
        total = {key: sum(totals[key] for totals in times) for key in times[0]}
        trial_count = len(run.blocks[0].read_trials())
        fold_count = len(run.blocks[0].read_fold_fits())
        print(f"{len(times)} workers, {trial_count} trials, {total['fits']} fits for {fold_count} folds")
        print(f"A worker ran for {total['all'] / len(times):.0f} s on average.")
        print(f"At most {max_connection_count} of {limit} connections were open, sampled every 50 ms.")
        print(f"The workers took {total['cpu']:.0f} s of CPU time in all.")
        for key, activity in (("fitting", "fitting"), ("database", "in database sessions, proposing included")):
            print(f"{total[key] / total['all']:.2%} of their time {activity}")


if __name__ == "__main__":
    main()
