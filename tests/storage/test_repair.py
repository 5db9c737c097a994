"""A resumed run recomputes corrupt or missing files, with bit-identical results."""

import json
import re
import shutil

import pytest
import torch
from helpers import make_dataset, prepare_run, read_fit_log, run_worker

import blocknas
from blocknas import BlocknasError
from blocknas.search.final_model import fit_final_network
from blocknas.search.worker import Worker
from blocknas.storage.records import (
    CanaryRecord,
    EnsembleSpec,
    FitRecord,
    SubjectPredictions,
    TrialProposal,
    TrialRecord,
)
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import CorruptRecordError, read_record, write_record

SETTINGS = {"search.families": "compact", "search.trials": 4}
DAMAGED_TRIAL = 2


def delete_file(path):
    path.unlink()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:40])


def zero_file_end(path):
    content = path.read_bytes()
    path.write_bytes(content[:-400].ljust(len(content), b"\0"))


def change_first_zero(path):
    path.write_bytes(path.read_bytes().replace(b"0", b"1", 1))


def strip_hash(path):
    content = json.loads(path.read_text())
    del content["record_sha256"]
    path.write_text(json.dumps(content))


def get_files_by_type(block):
    selection = block.read_selection()
    member = selection.members[0]
    return {
        "proposal": block.get_proposal_file(DAMAGED_TRIAL),
        "result": block.get_trial_file(DAMAGED_TRIAL),
        "fold": block.get_fold_file(member.trial, member.fold),
        "predictions": block.get_predictions_file(member.trial, 1),
        "checkpoint": block.get_checkpoint_file(member.trial, member.fold),
        "selection": block.selection_file,
        "refit": block.get_refit_file(selection, block.test_subjects[0]),
    }


def count_required_fits(block, file_type, has_study):
    """Return the number of fits that restore a file. The study has a copy of all but checkpoints and refits."""
    if file_type == "refit":
        return len(block.read_selection().members)
    if file_type == "checkpoint":
        return 1
    if has_study or file_type in ("result", "selection"):
        return 0
    if file_type == "proposal":
        return sum(fit.trial == DAMAGED_TRIAL for fit in block.read_fold_fits())
    return 1


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """The results of an undamaged run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("BLOCKNAS_DATABASE_URL", raising=False)
        results = run_worker(prepare_run(tmp_path_factory.mktemp("reference") / "run", make_dataset(), **SETTINGS))
    blocknas.report(results.run.path)
    return results


@pytest.fixture
def run(reference, tmp_path):
    return RunDirectory(shutil.copytree(reference.run.path, tmp_path / "run"))


def assert_resume_restores_predictions(run, reference):
    results = run_worker(prepare_run(run.path, make_dataset(), **SETTINGS))
    assert blocknas.audit(run.path).passed
    assert list(results.iter_prediction_rows()) == list(reference.iter_prediction_rows())


@pytest.mark.parametrize("has_study", [True, False])
@pytest.mark.parametrize(
    ("file_type", "damage_file", "is_parsed_by_status"),
    [
        ("proposal", delete_file, False),
        ("result", truncate_file, True),
        ("fold", zero_file_end, False),
        ("predictions", change_first_zero, False),
        ("checkpoint", delete_file, False),
        ("selection", truncate_file, True),
        ("refit", zero_file_end, False),
    ],
)
def test_resume_recomputes_only_damaged_file(reference, run, file_type, damage_file, is_parsed_by_status, has_study):
    expected_fit_count = count_required_fits(run.blocks[0], file_type, has_study)
    path = get_files_by_type(run.blocks[0])[file_type]
    damage_file(path)
    if not has_study:
        (run.path / "study.db").write_bytes(b"not a database" * 99)

    if is_parsed_by_status:
        with pytest.raises(BlocknasError, match=re.escape(f"{path} is damaged")):
            blocknas.status(run.path)
    else:
        status = blocknas.status(run.path)
        assert status.standing.state == "unchecked"
        assert status.summary is None

    assert_resume_restores_predictions(run, reference)
    assert len(read_fit_log(run.path)) == len(read_fit_log(reference.run.path)) + expected_fit_count


def test_checkpoint_from_other_hardware_is_recomputed_with_its_refits(reference, run):
    block = run.blocks[0]
    selection = block.read_selection()
    fold_file = get_files_by_type(block)["fold"]
    write_record(fold_file, read_record(fold_file, FitRecord).model_copy(update={"weights": "other"}))
    for test_subject, predictions in list(block.iter_subject_predictions()):
        fits = [predictions.fits[0].model_copy(update={"started_from": "other"}), *predictions.fits[1:]]
        write_record(block.get_refit_file(selection, test_subject), predictions.model_copy(update={"fits": fits}))
    block.selection_file.unlink()
    assert_resume_restores_predictions(run, reference)


def test_damaged_final_weights_are_refitted(run):
    device = torch.device("cpu")
    block = run.deployment_block
    Worker(run, device, "test", use_managed_server=False, log_file=None).run_tasks([block], [])
    fit_final_network(run, device)
    weights_file = block.get_final_weights_file(block.read_selection())
    expected_weights = weights_file.read_bytes()
    zero_file_end(weights_file)
    fit_final_network(run, device)
    assert weights_file.read_bytes() == expected_weights


def test_block_records_without_hash_are_corrupt(reference, run):
    paths = get_files_by_type(run.blocks[0])
    record_types = {
        "proposal": TrialProposal,
        "result": TrialRecord,
        "fold": FitRecord,
        "selection": EnsembleSpec,
        "refit": SubjectPredictions,
    }
    for file_type, record_type in record_types.items():
        strip_hash(paths[file_type])
        with pytest.raises(CorruptRecordError, match="its hash is missing"):
            read_record(paths[file_type], record_type)
    assert_resume_restores_predictions(run, reference)


def test_canary_without_hash_is_corrupt(run):
    canary = CanaryRecord(subject="s0", with_real_data="", with_scrambled_data="", in_the_run="")
    write_record(run.get_canary_file("s0"), canary)
    assert len(run.read_canaries()) == 1
    strip_hash(run.get_canary_file("s0"))
    with pytest.raises(CorruptRecordError, match="its hash is missing"):
        run.read_canaries()


@pytest.mark.parametrize("fill_byte", [b"\0", b"\xff"])
@pytest.mark.parametrize("byte_range", [slice(None), slice(0, 30), slice(500, 2000)])
def test_repair_rebuilds_corrupt_fit_log(reference, run, byte_range, fill_byte):
    content = bytearray(run.fit_log_file.read_bytes())
    content[byte_range] = fill_byte * len(content[byte_range])
    run.fit_log_file.write_bytes(content)
    repair_run(run)
    expected_lines = reference.run.fit_log_file.read_text().splitlines()
    assert sorted(run.fit_log_file.read_text().splitlines()) == sorted(expected_lines)
