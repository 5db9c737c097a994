"""The canary test: scrambling a test subject's data must not change the model that scores that subject."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from blocknas.data import store_info
from blocknas.data.dataset import read_subjects
from blocknas.data.source import DataSource, SubjectData
from blocknas.data.store import Store, write_store
from blocknas.errors import BlocknasError
from blocknas.launch.local import processes
from blocknas.launch.prepare import check_store_exists
from blocknas.launch.resource_needs import check_canary_space
from blocknas.launch.worker_process import supervise_processes
from blocknas.storage.atomic_files import compute_sha256
from blocknas.storage.database import DATABASE_URL_VARIABLE
from blocknas.storage.locks import acquire_lock_or_raise
from blocknas.storage.records import CanaryRecord, RunManifest
from blocknas.storage.run_directory import MANIFEST_FILENAME, RunDirectory
from blocknas.storage.serialization import write_record


def _scramble_subject(subject: SubjectData, run: RunDirectory) -> SubjectData:
    """Return `subject` with high-amplitude noise and a constant label, which change any statistic that includes it."""
    assert subject.labels is not None
    label_candidates = run.data_info.classes or ["1e12", "-1e12"]
    new_label = next(label for label in label_candidates if label != subject.labels[0])
    labels = np.full(len(subject.signals), new_label)
    if run.config.has_adaptation:  # `protocol.adapt` is allowed to read the test subject's signals
        return replace(subject, labels=labels)
    amplitude = min(1 + 10 * float(np.abs(subject.signals).max()), 1e12)
    noise = np.random.default_rng(0).standard_normal(subject.signals.shape, np.float32)
    noise += 1
    noise *= amplitude
    return replace(subject, signals=noise, labels=labels)


def _create_scrambled_manifest(run: RunDirectory, test_subject: str, store_path: Path) -> RunManifest:
    """Write a copy of the run's data with `test_subject` scrambled to `store_path`, and return a manifest for it."""
    data_info = run.data_info
    subjects = (
        _scramble_subject(subject, run) if subject.id == test_subject else subject
        for subject in read_subjects(Store(run.store_path), data_info)
    )
    source = DataSource("arrays", data_info.channels, None, len(data_info.subjects), subjects)
    store_info.log.disabled = True  # its warnings about the scrambled subject would seem to be about the user's data
    try:
        store = write_store(source, store_path)
    finally:
        store_info.log.disabled = False
    subject_infos = {}
    for stored_subject in store.info.subjects:
        updates = {"digest": stored_subject.sha256}
        if stored_subject.id == test_subject:
            (updates["label"],) = stored_subject.class_windows
        subject_infos[stored_subject.id] = data_info.subjects[stored_subject.id].model_copy(update=updates)
    scrambled_info = data_info.model_copy(update={"subjects": subject_infos, "merged": {}})
    return run.manifest.model_copy(update={"store": str(store.path), "data": scrambled_info})


def _compute_model_digest(run: RunDirectory, test_subject: str) -> str | None:
    """Return the digests of the models that scored `test_subject`, or None if the subject has not been scored."""
    block = run.get_subject_block(test_subject)
    selection = block.read_selection()
    if not selection or test_subject in block.find_unscored_subjects():
        return None
    digests = []
    for scored_selection in selection.distinct_selections:
        predictions = dict(block.iter_subject_predictions(scored_selection))[test_subject]
        digest = scored_selection.compute_digest(predictions.fits)
        if run.config.has_adaptation:
            digest = compute_sha256(f"{digest} {predictions.probabilities}".encode())
        digests.append(digest)
    return digests[0] if len(digests) == 1 else compute_sha256(" ".join(digests).encode())


def run_canary(run: RunDirectory, test_subject: str) -> None:
    """Repeat the search and the refit of `test_subject` on real and on scrambled data, and record the models' digests.

    Both scratch runs use the same worker processes as any other run. Each fills its own feature cache, since a shared
    one would hide any effect of the scrambled subject on the features of others.
    """
    block = run.get_subject_block(test_subject)
    processes.count_gpus(run.config)  # fails early if the device is unavailable
    check_store_exists(run, run.store_path)
    scratch_directory = run.path / "canary" / "scratch"
    with acquire_lock_or_raise(run.get_lock_file("canary"), f"The canary of {run.path}"):
        shutil.rmtree(scratch_directory, ignore_errors=True)
        check_canary_space(run)
        real_manifest = run.manifest.model_copy(update={"store": str(run.store_path)})
        scrambled_manifest = _create_scrambled_manifest(run, test_subject, scratch_directory / "data.zarr")
        real_run = RunDirectory(scratch_directory / "real", real_manifest)
        scrambled_run = RunDirectory(scratch_directory / "scrambled", scrambled_manifest)
        scratch_runs = [real_run, scrambled_run]
        for scratch_run in scratch_runs:
            write_record(scratch_run.path / MANIFEST_FILENAME, scratch_run.manifest)

        options = ["--deterministic", "--search", str(block.id), "--targets", str(run.subject_to_index[test_subject])]
        workers = [
            processes.start_worker_process(scratch_run, "canary", "work", options, {DATABASE_URL_VARIABLE: ""})
            for scratch_run in scratch_runs
        ]
        supervise_processes(workers)

        real_digest = _compute_model_digest(real_run, test_subject)
        scrambled_digest = _compute_model_digest(scrambled_run, test_subject)
        if real_digest is None or scrambled_digest is None:
            raise BlocknasError(f"The canary did not finish.{''.join(map(processes.describe_failures, scratch_runs))}")
        record = CanaryRecord(
            subject=test_subject,
            with_real_data=real_digest,
            with_scrambled_data=scrambled_digest,
            in_the_run=_compute_model_digest(run, test_subject),
        )
        write_record(run.get_canary_file(test_subject), record)
        shutil.rmtree(scratch_directory)
