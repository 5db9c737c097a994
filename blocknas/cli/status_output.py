"""The terminal output of `status`."""

from collections import Counter
from collections.abc import Sequence

from blocknas.cli.output import make_relative_to_cwd
from blocknas.launch.status import RunStatus
from blocknas.launch.terminal import print_line, print_table
from blocknas.metrics import get_metric
from blocknas.protocol import BlockId
from blocknas.results.formatting import format_score
from blocknas.results.report.summary_text import iter_headline_rows

_MAX_LISTED_FAILURES = 20


def _format_job_states(status: RunStatus, block_id: BlockId | None) -> str:
    """Count the Slurm jobs of a block by kind and state. `block_id=None` selects the jobs that have no block."""
    if block_id is None:
        jobs = [job for job in status.jobs if not job.blocks]
    else:
        jobs = [job for job in status.jobs if block_id in job.blocks]
    counts = Counter((job.kind, job.state_description) for job in jobs)
    return ", ".join(f"{kind} {count} {state}" for (kind, state), count in counts.items())


def _print_blocks(status: RunStatus) -> None:
    jobs_header = "Slurm" if status.jobs else ""
    rows: list[Sequence[object]] = [("Block", "Trials", "Best inner score", "Parameters", "Refits", jobs_header)]
    for block in status.blocks:
        trials = f"{block.trial_count}/{status.trial_count}"
        if block.failed_trials:
            trials += f" ({len(block.failed_trials)} failed)"
        best_score = block.best_score
        if best_score:
            best_score *= get_metric(status.metric).sign  # the search maximizes the negative of an error
        parameters = f"{block.parameter_count:,}" if block.parameter_count else "–"
        refits = f"{block.refit_count}/{block.test_subject_count}" if block.test_subject_count else "–"
        job_states = _format_job_states(status, block.block)
        rows.append((block.block, trials, format_score(best_score, status.metric), parameters, refits, job_states))
    print_table(rows)
    print_line()
    other_job_states = _format_job_states(status, None)
    if other_job_states:
        print_line(f"Other jobs: {other_job_states}")


def _print_failures(status: RunStatus) -> None:
    failed_trials = [(block.block, trial) for block in status.blocks for trial in block.failed_trials]
    for block_id, trial in failed_trials[:_MAX_LISTED_FAILURES]:
        print_line(f"Block {block_id}, trial {trial.trial} failed without stopping the search: {trial.note}")
    for block in status.blocks:
        for trial in block.added_by_hand[:_MAX_LISTED_FAILURES]:
            print_line(f"Block {block.block}, trial {trial.trial} was added by hand: {trial.note or trial.state}")
    for failure in status.failures[:_MAX_LISTED_FAILURES]:
        print_line(f"FAILED {failure.task}: {failure.cause}\n  log: {failure.log}")
    unlisted_count = len(status.failures) - _MAX_LISTED_FAILURES
    if unlisted_count > 0:
        print_line(f"… and {unlisted_count} more in {make_relative_to_cwd(status.path / 'failures')}")
    for name, state, log_file in status.failed_jobs[:_MAX_LISTED_FAILURES]:
        print_line(f"Slurm job {name}: {state}")
        if log_file.exists():
            print_line(f"  log: {log_file}")


def print_status(status: RunStatus) -> None:
    run_path = make_relative_to_cwd(status.path)
    print_line(f"{run_path}: {status.description}\n")
    _print_blocks(status)
    _print_failures(status)
    for message in status.messages:
        print_line(message)
    if status.summary:
        print_table([*iter_headline_rows(status.summary), ("Report", run_path / "report.html")])
    elif status.is_active:
        print_line("In progress; results so far are partial.")
    elif status.standing.state == "partial":
        print_line("PARTIAL RUN, with no active worker. `run` or `submit` resumes it.")
    else:
        print_line(f"NO RESULT. The run {status.standing.error_message}")
