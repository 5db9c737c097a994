"""Running an analysis on this machine."""

from typing import Any

from blocknas.analyses.registry import describe_analysis, summarize_analyses, write_variant_plan
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.local import processes
from blocknas.launch.local.experiment import open_finished_run
from blocknas.launch.progress_display import track_item_progress
from blocknas.launch.terminal import format_count, print_line
from blocknas.launch.worker_process import supervise_processes
from blocknas.results.collect import collect_results
from blocknas.results.run_results import RunResults
from blocknas.storage.analysis_directory import AnalysisDirectory, AnalysisKind, Variant


def run_analysis_local(
    config: ExperimentConfig,
    kind: AnalysisKind,
    variants: list[Variant],
    requested_worker_count: int | None,
    show_progress: bool,
) -> dict[str, Any]:
    """Run the pending `variants`, rewrite the report, and return the run's new summary."""
    gpu_count = processes.count_gpus(config)
    with open_finished_run(config, gpu_count) as run:
        worker_count = processes.resolve_worker_count(run, gpu_count, requested_worker_count)
        directory = AnalysisDirectory(run, kind)
        plan = write_variant_plan(directory, variants, RunResults(run).summary)
        pending_variants = list(directory.iter_pending_variants(plan))
        # Several workers can work on one variant, unless it is a permutation.
        if kind == "permute" or not pending_variants:
            worker_count = min(worker_count, len(pending_variants))
        if show_progress:
            print_line(f"{describe_analysis(directory, plan)}; {format_count(worker_count, 'worker')}.", stderr=True)
        run.clear_failures()
        with track_item_progress("runs", len(pending_variants), show_progress) as advance_progress:

            def count_finished_variants() -> None:
                for variant in pending_variants[: 2 * worker_count]:  # workers claim the variants in order
                    if directory.read_result(variant):
                        pending_variants.remove(variant)
                        advance_progress()

            workers = processes.start_workers(run, kind, worker_count, kind, ["--join-running"])
            supervise_processes(workers, count_finished_variants)
        summary = collect_results(run, summarize_analyses)
    unfinished_count = len(list(directory.iter_pending_variants(plan)))
    if unfinished_count:
        raise BlocknasError(
            f"{unfinished_count} of {len(variants)} runs did not finish.{processes.describe_failures(run)}\n"
            f"{processes.RETRY_ADVICE}"
        )
    return summary
