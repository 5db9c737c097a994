"""The audit of teachers and of pretraining, on a finished run to which consistent or leaking records are added."""

import pytest

from blocknas.results.audit.checks import audit_records
from blocknas.results.run_results import RunResults
from blocknas.storage.records import FitRecord, SubjectPredictions
from blocknas.storage.repair import repair_run
from blocknas.storage.run_directory import RunDirectory
from blocknas.storage.serialization import read_record, write_record


def update_fit(path, **fields):
    write_record(path, read_record(path, FitRecord).model_copy(update=fields))


def update_refit(block, **fields):
    path = block.get_refit_file(block.read_selection(), block.test_subjects[0])
    record = read_record(path, SubjectPredictions)
    fits = [record.fits[0].model_copy(update=fields), *record.fits[1:]]
    write_record(path, record.model_copy(update={"fits": fits}))


def get_pretraining_file(block):
    return block.get_pretraining_file(block.read_selection().members[0].trial)


@pytest.fixture
def block(run_copy):
    block = RunDirectory(run_copy).blocks[0]
    template = read_record(block.get_fold_file(0, 0), FitRecord)
    for fold in (0, 1, None):
        subjects = block.search_subjects if fold is None else block.split.get_training_subjects(fold)
        fields = {"stage": "teacher", "trial": None, "fold": fold, "weights": f"of {fold}", "read": {"fit": subjects}}
        write_record(block.get_teacher_file(fold), template.model_copy(update=fields))
    update_fit(block.get_fold_file(0, 0), teacher="of 0")
    member = block.read_selection().members[0]
    fields |= {"stage": "pretrain", "trial": member.trial, "weights": "pretrained", "teacher": "of None"}
    fields["started_from"] = member.checkpoint
    write_record(get_pretraining_file(block), template.model_copy(update=fields))
    update_refit(block, teacher="of None", started_from="pretrained")
    return block


def test_consistent_teachers_pass_and_count_as_fits(block, finished_run):
    audit = audit_records(RunResults(block.run))
    assert audit.violations == []
    assert audit.fit_count == finished_run.summary["compute"]["fits"] + 4


@pytest.mark.parametrize(
    ("modify_block", "expected_message"),
    [
        (
            lambda block: update_fit(block.get_teacher_file(0), read={"fit": block.search_subjects}),
            "Leak: the teacher of block 0, fold 0 read validation subject",
        ),
        (
            lambda block: update_fit(block.get_teacher_file(None), read={"validate": list(block.test_subjects)}),
            "Leak: the teacher of block 0 read test subject",
        ),
        (lambda block: update_fit(block.get_teacher_file(1), read={}), "lists no training subjects"),
        (lambda block: update_fit(block.get_teacher_file(1), block=1), "not one of its teachers"),
        (
            lambda block: update_fit(block.get_fold_file(0, 0), teacher="of None"),
            "Leak: block 0, trial 0, fold 0 was taught by the teacher of block 0.",
        ),
        (lambda block: update_refit(block, teacher="of 1"), "was taught by the teacher of block 0, fold 1"),
        (
            lambda block: update_fit(block.get_fold_file(0, 0), read={"validate": list(block.split.folds[0])}),
            "which its teacher read",
        ),
        (
            lambda block: update_fit(get_pretraining_file(block), read={"fit": block.run.subjects}),
            "Leak: the pretraining of block 0",
        ),
        (lambda block: update_fit(get_pretraining_file(block), block=1), "belongs to another block"),
        (lambda block: update_fit(get_pretraining_file(block), started_from="other"), "did not start from its own"),
        (lambda block: get_pretraining_file(block).unlink(), "did not start from its own"),
    ],
)
def test_audit_finds_violation(block, modify_block, expected_message):
    modify_block(block)
    assert expected_message in " ".join(audit_records(RunResults(block.run)).violations)


def test_repair_removes_a_refit_whose_pretraining_record_is_damaged(block):
    repair_run(block.run)
    assert block.find_unscored_subjects() == []
    get_pretraining_file(block).write_text("{")
    repair_run(block.run)
    assert block.find_unscored_subjects() == [block.test_subjects[0]]
