"""Writes a run's tables, summary and report from its records. A run that fails its audit gets no scores."""

import json
from typing import Any

from blocknas.results.audit.checks import audit_records
from blocknas.results.audit.validity import (
    add_checksum,
    compute_records_fingerprint,
    list_result_files,
    update_stale_marker,
)
from blocknas.results.formatting import format_csv
from blocknas.results.report.writer import render_report_files, render_template
from blocknas.results.run_results import AnalysisSummarizer, RunResults
from blocknas.storage.cleanup import remove_run_temp_files
from blocknas.storage.fit_log import backfill_fit_log
from blocknas.storage.owned_files import OwnedFiles
from blocknas.storage.run_directory import RunDirectory

# After a failed audit, all other keys of the summary are set to None.
_METADATA_KEYS = {
    "format",
    "complete",
    "subjects",
    "missing_subjects",
    "seed",
    "settings",
    "data",
    "versions",
    "later_versions",
}


def collect_results(run: RunDirectory, summarize_analyses: AnalysisSummarizer) -> dict[str, Any]:
    """Audit `run`, write its output files, and return its summary."""
    remove_run_temp_files(run.path)
    fingerprint = compute_records_fingerprint(run)
    results = RunResults(run, summarize_analyses)
    backfill_fit_log(run, results.all_fits + run.deployment_block.read_all_fits())
    audit = audit_records(results)
    if audit.passed:
        summary = results.summary
        contents = render_report_files(results, audit)
        contents[run.predictions_file.name] = format_csv(results.iter_prediction_rows())
        contents[run.subjects_file.name] = format_csv(results.iter_subject_rows())
    else:
        summary = {key: value if key in _METADATA_KEYS else None for key, value in results.summary.items()}
        contents = {run.report_file.name: render_template("audit_failed.html", run=run, violations=audit.violations)}

    owned_files = OwnedFiles(run.path)
    owned_files.write_files(contents)
    current_files = {*contents, run.summary_file.name}
    owned_files.remove_files(name for name in list_result_files(run) if name not in current_files)
    update_stale_marker(run, audit.passed)

    summary = summary | {"audit": {"passed": audit.passed, "breaches": audit.violations}}
    summary = add_checksum(summary, fingerprint, run)
    # The summary marks the run as collected, so it is written last.
    owned_files.write_files({run.summary_file.name: json.dumps(summary, indent=1)})
    return summary
