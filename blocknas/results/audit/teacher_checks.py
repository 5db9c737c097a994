"""Checks that each teacher read only the subjects that its students may read, and that each student used its own."""

from collections.abc import Iterator, Sequence

from blocknas.errors import format_list
from blocknas.storage.records import FitRecord
from blocknas.storage.run_directory import BlockDirectory


def _get_subjects_read(block: BlockDirectory, fit: FitRecord) -> set[str]:
    return {subject for subjects in fit.find_read_subjects(block.run.subjects).values() for subject in subjects}


def _describe_teacher(teacher: FitRecord) -> str:
    name = f"the teacher of block {teacher.block}"
    return name if teacher.fold is None else f"{name}, fold {teacher.fold}"


def _check_teacher(block: BlockDirectory, teacher: FitRecord) -> Iterator[str]:
    name = _describe_teacher(teacher)
    if teacher.block != block.id or teacher.fold not in (None, *range(len(block.split.folds))):
        yield f"Block {block.id} holds the record of {name}, which is not one of its teachers."
        return
    if not teacher.read.get("fit"):
        yield f"The record of {name} lists no training subjects."
    subjects_read = _get_subjects_read(block, teacher)
    test_subjects = sorted(subjects_read.intersection(block.test_subjects))
    if test_subjects:
        yield f"Leak: {name} read test subject {format_list(test_subjects)}."
    if teacher.fold is not None:
        validation_subjects = sorted(subjects_read.intersection(block.split.folds[teacher.fold]))
        if validation_subjects:
            yield f"Leak: {name} read validation subject {format_list(validation_subjects)}."


def _check_student(block: BlockDirectory, student: FitRecord, teachers: Sequence[FitRecord]) -> Iterator[str]:
    """`teachers` are the records whose outputs have the digest that `student` names."""
    if student.stage == "search":
        name = f"block {student.block}, trial {student.trial}, fold {student.fold}"
    elif student.stage == "pretrain":
        name = f"the pretraining of block {student.block}, trial {student.trial}"
    else:
        name = f"the refit for subject {student.target}"
    own_teachers = [teacher for teacher in teachers if teacher.fold == student.fold]
    if not own_teachers:
        yield f"Leak: {name} was taught by {_describe_teacher(teachers[0])}."
        return
    unlisted_subjects = sorted(_get_subjects_read(block, own_teachers[0]) - _get_subjects_read(block, student))
    if unlisted_subjects:
        yield f"The record of {name} omits subject {format_list(unlisted_subjects)}, which its teacher read."


def check_teachers(block: BlockDirectory, fits: Sequence[FitRecord]) -> Iterator[str]:
    """Yield one message per violation among `fits`, which are all fits of `block`.

    A student that was imported from a shared study has no teacher record here. Its own record lists the subjects that
    its teacher read, and is checked like that of any fit.
    """
    teachers = [fit for fit in fits if fit.stage == "teacher"]
    for teacher in teachers:
        yield from _check_teacher(block, teacher)
    for fit in fits:
        matching_teachers = [teacher for teacher in teachers if teacher.weights == fit.teacher]
        if matching_teachers:
            yield from _check_student(block, fit, matching_teachers)
