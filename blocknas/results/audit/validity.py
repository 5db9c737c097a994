"""Decides whether a run is finished and valid. All code that shows or passes on a run's score checks this first.

The audit needs numpy, which a login node lacks. So `summary.json` stores the audit result with a checksum (the key
`seal`) of the summary and of the files that it was computed from. The summary is used only if the checksum matches.
"""

import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from blocknas.errors import BlocknasError, format_list
from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.records import SUMMARY_FORMAT
from blocknas.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from blocknas.results.run_results import RunResults

log = logging.getLogger(__name__)

STALE_MARKER_FILENAME = "STALE.txt"
# The figures of releases that kept no index of their output files.
_UNINDEXED_FIGURES = (
    *("subjects", "predicted", "confusion", "recall", "roc", "calibration", "baseline", "permutation", "seeds"),
    *("ablation", "search_history", "score_by_budget", "score_by_size", "learning_curves", "time_spent"),
)
# "unchecked": complete, but the current records are not audited. "unsound": the audit failed. "sound": it passed.
ValidityState = Literal["partial", "unchecked", "unsound", "sound"]


@dataclass(frozen=True)
class RunValidity:
    state: ValidityState
    missing_subjects: Sequence[str] = ()
    violations: Sequence[str] = ()

    @property
    def error_message(self) -> str | None:
        """The reason why the run has no result, as a sentence that starts after the run's name."""
        if self.state == "partial":
            return f"is a partial run: it has no result for {format_list(self.missing_subjects)}."
        if self.state == "unchecked":
            return "has no summary that matches its records. `blocknas report` audits them and writes it."
        if self.state == "unsound":
            return "\n  - ".join(["fails its audit, so it has no result:", *self.violations[:8]])
        return None

    def require_valid(self, run_name: object) -> None:
        if self.error_message:
            raise BlocknasError(f"{run_name} {self.error_message}")


def determine_validity(missing_subjects: Sequence[str], violations: Sequence[str] | None) -> RunValidity:
    """`violations` is None if the current records have not been audited."""
    if violations:
        return RunValidity("unsound", missing_subjects, violations)
    if missing_subjects:
        return RunValidity("partial", missing_subjects)
    return RunValidity("unchecked" if violations is None else "sound", missing_subjects)


def get_validity(summary: dict[str, Any]) -> RunValidity:
    """`summary` must be newly collected, or have a matching checksum."""
    return determine_validity(summary["missing_subjects"], summary["audit"]["breaches"])


def _read_verified_summary(run: RunDirectory) -> dict[str, Any] | None:
    """Return the summary if it is readable, has the current format, and matches its checksum."""
    try:
        summary = run.read_summary()
    except BlocknasError:
        return None
    if not isinstance(summary, dict) or summary.get("format") != SUMMARY_FORMAT:
        return None
    return summary if summary == add_checksum(summary, compute_records_fingerprint(run), run) else None


def read_validity(run: RunDirectory) -> tuple[RunValidity, dict[str, Any] | None]:
    """Return the stored audit result without auditing again, and the summary if the run is valid."""
    missing_subjects = [subject for block in run.blocks for subject in block.find_unscored_subjects()]
    summary = None if missing_subjects else _read_verified_summary(run)
    if summary is None:
        return determine_validity(missing_subjects, None), None
    validity = get_validity(summary)
    return validity, summary if validity.state == "sound" else None


def audit_validity(results: "RunResults") -> RunValidity:
    """Audit the records, and the tables if they are written. This changes no file."""
    from blocknas.results.audit.checks import audit_records, audit_run

    summary = results.run.read_summary()
    audit = audit_run(results, summary) if summary else audit_records(results)
    return determine_validity(results.missing_subjects, audit.violations)


def list_result_files(run: RunDirectory) -> list[str]:
    """Return the files that may contain a score, relative to the run directory. User files are not included."""
    names = [path.name for path in (run.summary_file, run.subjects_file, run.predictions_file, run.report_file)]
    names += ["paper/methods.txt", "paper/table.tex", "paper/architectures.tex", "paper/architectures.csv"]
    names += [f"paper/{figure}.pdf" for figure in _UNINDEXED_FIGURES]
    names += [name for name in OwnedFiles(run.path).names if name.startswith("paper/")]
    return list(dict.fromkeys(names))


def was_finished(run: RunDirectory) -> bool:
    """Whether the last summary is of a complete run, or is unreadable. The current records are not considered."""
    try:
        summary = run.read_summary()
    except BlocknasError:
        return True
    return isinstance(summary, dict) and bool(summary.get("complete"))


def delete_outputs(run: RunDirectory) -> None:
    """Remove the result files. Those of a finished run are moved to a backup, since nothing replaces them yet."""
    owned_files = OwnedFiles(run.path)
    if was_finished(run):
        owned_files.archive_files(list_result_files(run))
        log.info("The previous report and tables are now in %s.", owned_files.backup_directory)
    else:
        owned_files.remove_files(list_result_files(run))


def write_stale_note(run: RunDirectory, reason: str) -> None:
    OwnedFiles(run.path).write_files({f"{run.model_directory.name}/{STALE_MARKER_FILENAME}": f"{reason}\n"})


def update_stale_marker(run: RunDirectory, is_valid: bool) -> None:
    """Mark the deployed model as stale if it no longer matches `run`, or else remove the marker.

    The marker is a file in the model directory, so copies of the model include it.
    """
    try:
        card = json.loads((run.model_directory / "model.json").read_bytes())
        deployed_trial_count = card["job"]["search"]["trials"]
    except (OSError, ValueError, KeyError, TypeError):
        return
    if not is_valid:
        write_stale_note(run, "Its run fails the audit, so the score on its model card is invalid.")
    elif run.config.has_search and deployed_trial_count != run.config.trial_count:
        reason = f"Its run was extended from {deployed_trial_count} to {run.config.trial_count} trials."
        write_stale_note(run, f"{reason} `blocknas deploy` rebuilds the model.")
    else:
        OwnedFiles(run.path).remove_files([f"{run.model_directory.name}/{STALE_MARKER_FILENAME}"])


def get_stale_warning(model_directory: Path) -> str | None:
    marker_file = model_directory / STALE_MARKER_FILENAME
    if not marker_file.exists():
        return None
    return f"The model {model_directory} is STALE. {marker_file.read_text().strip()}"


def _iter_audited_files(run: RunDirectory) -> Iterator[Path]:
    """Yield the files that the audit reads. Only members' weights and predictions count, which keeps `status` fast."""
    yield from run.path.glob("canary/*.json")
    for block in run.blocks:
        yield from block.path.rglob("[!.]*.json")
        selection = block.read_selection()
        if selection is None:
            continue
        for member in selection.all_members:
            if member.trial is None:
                continue
            for fold in range(run.config.protocol.inner_folds):
                yield block.get_predictions_file(member.trial, fold)
            yield block.get_checkpoint_file(member.trial, member.fold or 0)


def _hash_files(run: RunDirectory, paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        if path.exists():
            digest.update(os.fsencode(path.relative_to(run.path)) + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def compute_records_fingerprint(run: RunDirectory) -> str:
    """Call this before reading the records, so that a concurrent change invalidates the checksum."""
    records_hash = _hash_files(run, sorted(_iter_audited_files(run), key=str))
    return f"{run.manifest.id} {run.config.trial_count} {records_hash}"


def add_checksum(summary: dict[str, Any], records_fingerprint: str, run: RunDirectory) -> dict[str, Any]:
    content = {key: value for key, value in summary.items() if key != "seal"}
    tables_hash = _hash_files(run, [run.subjects_file, run.predictions_file])
    text = records_fingerprint + tables_hash + json.dumps(content)
    return content | {"seal": hashlib.sha256(text.encode()).hexdigest()}
