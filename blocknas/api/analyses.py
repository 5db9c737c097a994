"""Analyses that repeat the whole protocol on variants of a finished run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocknas.analyses.ablate import create_ablation_variants
from blocknas.analyses.permute import create_permutation_variants
from blocknas.analyses.repeat import create_seed_variants
from blocknas.api.result import PathLike, Result
from blocknas.config.host_resources import check_process_limits
from blocknas.storage.analysis_directory import AnalysisKind, Variant
from blocknas.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from blocknas.launch.slurm.submission import Submission

ChannelGroup = str | Sequence[str]


def _run_analysis(
    run: PathLike | Result,
    kind: AnalysisKind,
    variants: list[Variant],
    slurm: bool = False,
    workers: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> "Result | Submission":
    from blocknas.launch.prepare import make_deployment_config

    run_path = RunDirectory(Path(run)).path
    config = make_deployment_config(run_path, settings)
    if slurm:
        from blocknas.launch.slurm.submit_analysis import submit_analysis

        return submit_analysis(config, kind, variants)
    check_process_limits()
    from blocknas.launch.local.recovery import repair_finished_run
    from blocknas.launch.local.run_analysis import run_analysis_local

    repair_finished_run(config, workers, progress)
    return Result(run_path, run_analysis_local(config, kind, variants, workers, progress))


def permute(run: PathLike | Result, draws: int = 100, **options: Any) -> "Result | Submission":
    """Test a run against chance, by repeating its whole protocol on permuted labels.

    Parameters
    ----------
    run : str | Path | Result
        A finished run.
    draws : int, default=100
        Number of permutations. The smallest possible p value is `1 / (draws + 1)`. Permutations that an earlier call
        finished are reused.
    **options
        `slurm=True` submits the analysis to Slurm. `workers` and `progress` are as for `run`. The job keys `device`
        and `cluster` override those of the run.

    Returns
    -------
    result : Result | Submission
        The run's result with `summary["permutation"]`, or with `slurm=True` the submitted `jobs`.
    """
    return _run_analysis(run, "permute", create_permutation_variants(draws), **options)


def repeat(run: PathLike | Result, seeds: int = 4, **options: Any) -> "Result | Submission":
    """Repeat a run's whole protocol with other seeds.

    Parameters
    ----------
    run : str | Path | Result
        A finished run.
    seeds : int, default=4
        Number of seeds in addition to the run's seed.
    **options
        `slurm`, `workers`, `progress`, `device` and `cluster`, as for `permute`.

    Returns
    -------
    result : Result | Submission
        The run's result with `summary["repeat"]`, or with `slurm=True` the submitted `jobs`.
    """
    variants = create_seed_variants(RunDirectory(Path(run)), seeds)
    return _run_analysis(run, "repeat", variants, **options)


def _list_channel_names(group: ChannelGroup) -> list[str]:
    if isinstance(group, str | int):
        return [str(group)]
    return [str(name) for name in group]


def ablate(
    run: PathLike | Result, groups: Mapping[str, ChannelGroup] | Sequence[ChannelGroup] | None = None, **options: Any
) -> "Result | Submission":
    """Repeat a run's whole protocol without each channel, or without each group of channels.

    Parameters
    ----------
    run : str | Path | Result
        A finished run.
    groups : list | dict | None, default=None
        The channels to exclude in each variant, as `["eda", ["x", "y", "z"]]`, or with titles as
        `{"motion": ["x", "y", "z"]}`. The default is the job's `model.groups`, or else one group per channel.
    **options
        `slurm`, `workers`, `progress`, `device` and `cluster`, as for `permute`.

    Returns
    -------
    result : Result | Submission
        The run's result with `summary["ablation"]`, or with `slurm=True` the submitted `jobs`.
    """
    if isinstance(groups, str):
        groups = [groups]
    if not isinstance(groups, Mapping):
        groups = {", ".join(_list_channel_names(group)): group for group in groups or ()}
    channels_by_title = {title: _list_channel_names(group) for title, group in groups.items()}
    variants = create_ablation_variants(RunDirectory(Path(run)), channels_by_title)
    return _run_analysis(run, "ablate", variants, **options)
