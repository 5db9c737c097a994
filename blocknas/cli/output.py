"""The terminal output of the commands that run, submit, audit, compare and deploy."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas.config.host_resources import format_byte_size
from blocknas.launch.terminal import print_line, print_table
from blocknas.results.formatting import (
    format_count_range,
    format_difference,
    format_difference_interval,
    format_duration,
    format_score,
)
from blocknas.results.report.summary_text import iter_headline_rows

if TYPE_CHECKING:
    from blocknas.api.result import Result
    from blocknas.launch.doctor.probe import CheckResult
    from blocknas.launch.local.runtime_estimate import RuntimeEstimate
    from blocknas.launch.slurm.submission import Submission
    from blocknas.results.audit.checks import AuditResult
    from blocknas.results.compare import Comparison

_CHECK_LABELS = {True: "ok", False: "FAILED", None: "skipped"}


def make_relative_to_cwd(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _iter_family_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    families = summary["model"]["families"]
    if len(families) > 1:
        yield "Members", ", ".join(f"{family['family']} {family['share']:.0%}" for family in families)
    skipped_by_reason = defaultdict(list)
    for name, reason in summary["left_out"].items():
        skipped_by_reason[reason].append(name)
    for reason, names in skipped_by_reason.items():
        yield "Skipped", f"{', '.join(names)}: {reason}"


def print_result(result: "Result") -> None:
    summary = result.checked_summary()
    run_path = make_relative_to_cwd(result.path)
    parameter_counts = [block["parameters"] for block in summary["blocks"] if block["parameters"]]
    mac_counts = [block["macs"] for block in summary["blocks"] if block.get("macs")]
    training = f"{summary['compute']['fits']} fits, {format_duration(summary['compute']['seconds'])}"
    failed_count = sum(block["trials"]["failed"] for block in summary["blocks"])
    if failed_count:
        training += f"; {failed_count} trial(s) failed"
    print_table(
        [
            *iter_headline_rows(summary),
            *_iter_family_rows(summary),
            ("Parameters", format_count_range(parameter_counts)),
            *([("MACs per window", format_count_range(mac_counts))] if mac_counts else []),
            ("Training", training),
            ("Audit", "no violation"),
            ("Report", run_path / "report.html"),
            ("Tables", f"summary.json, subjects.csv and predictions.csv in {run_path}"),
        ]
    )


def print_runtime_estimate(estimate: "RuntimeEstimate") -> None:
    print_line(estimate.description)
    print_line(estimate.fit_count_description)
    duration = format_duration(estimate.seconds)
    print_line(f"Expected time: about {duration} with {estimate.workers} worker(s) on {estimate.device_name}.")
    print_line(f"Expected memory: about {format_byte_size(estimate.memory_bytes)} per worker.")
    print_line(
        f"Expected disk space: about {format_byte_size(estimate.disk_bytes)}, of which "
        f"{format_byte_size(estimate.cache_bytes)} is a cache that is deleted at the end; "
        f"{format_byte_size(estimate.free_disk_bytes)} is free."
    )


def print_submission(submission: "Submission") -> None:
    for script in submission.scripts:
        print_line(script + "\n")
    print_line(submission.description)
    if submission.jobs:
        print_table([("Job", "Name", "Tasks", "Dependency"), *submission.jobs])
    print_line(submission.message)


def print_checks(checks: "Iterable[CheckResult]") -> None:
    print_table((_CHECK_LABELS[check.passed], check.name, " ".join(check.detail.splitlines())) for check in checks)


def print_audit_result(audit: "AuditResult") -> None:
    for violation in audit.violations:
        print_line(f"VIOLATION  {violation}")
    for canary in audit.canaries:
        suffix = "; the run has the same weights" if canary.in_the_run == canary.with_real_data else ""
        print_line(
            f"Canary {canary.subject}: weights {canary.with_real_data[:12]} with its data, "
            f"{canary.with_scrambled_data[:12]} with scrambled data{suffix}."
        )
    if audit.violations:
        print_line(f"Audit FAILED with {len(audit.violations)} violation(s). Do not use this result.")
    elif audit.missing_subject_count:
        print_line(
            f"PARTIAL RUN: no violation in {audit.fit_count} fits so far, but {audit.missing_subject_count} subjects "
            "are not scored."
        )
    else:
        print_line(
            f"Audit passed: {audit.fit_count} fits, {audit.scored_subject_count} subjects.\n"
            "No test subject was used for a scaler, teacher, trial, checkpoint or refit that its score depends on.\n"
            "The checkpoints match their checksums, and the tables match the predictions."
        )
    if audit.adaptation:
        print_line(f"Exception: the models were {audit.adaptation}. A canary changes only the subject's labels.")


def _format_comparison_row(comparison: "Comparison") -> Sequence[object]:
    metric = comparison.metric
    return (
        comparison.other.name,
        len(comparison.run.scores),
        format_score(comparison.run.mean_score, metric),
        format_score(comparison.other.mean_score, metric),
        format_difference(comparison.difference, metric),
        format_difference_interval(comparison.interval, metric),
        f"{comparison.p_holm:.2g}",
        f"{comparison.wins}/{comparison.ties}/{comparison.losses}",
    )


def print_comparisons(comparisons: "Sequence[Comparison]") -> None:
    run = comparisons[0].run
    cost_rows = [("", "Parameters", "Training")]
    for model in [run, *(comparison.other for comparison in comparisons)]:
        duration = "–" if model.compute_seconds is None else format_duration(model.compute_seconds)
        cost_rows.append((model.name, format_count_range(model.parameter_counts), duration))
    print_table(cost_rows)

    print_line(f"\n{run.name} minus each of the others, in {comparisons[0].metric}, over their common subjects:")
    header = ("", "Subjects", "Run", "Other", "Difference", "95% interval", "p (Holm)", "Wins/ties/losses")
    print_table([header, *map(_format_comparison_row, comparisons)])
    print_line("\nThe interval and p are corrected for blocks and overlapping training sets.")
    for note in dict.fromkeys(note for comparison in comparisons for note in comparison.notes):
        print_line(note)


def print_model_summary(model_directory: Path) -> None:
    from blocknas.inference.model_card import README_FILENAME, read_model_card

    card = read_model_card(model_directory)
    path = make_relative_to_cwd(model_directory)
    onnx = f"none: {card.onnx_problem}" if card.onnx_error is None else f"agrees with torch to {card.onnx_error:.0e}"
    score = f"{card.metric} {format_score(card.score, card.metric)} (chance {format_score(card.chance, card.metric)})"
    rows = [("WARNING", warning) for warning in card.warnings]
    rows.append(("Model", f"{path} ({card.parameters:,} parameters, {card.latency_ms:.2f} ms per window)"))
    rows.append(("ONNX", onnx))
    rows.append(("Estimate", f"{score} for a new subject: the run's score, not a test of these weights"))
    if card.job.has_adaptation:
        rows.append(("Models", card.job.adaptation_description))
    rows.append(("Card", str(path / README_FILENAME)))
    rows.append(("Usage", f"blocknas predict {path} DATA --out FILE.csv"))
    print_table(rows)
