"""Planning jobs and building their sbatch options, tested without Slurm."""

from pathlib import Path

import pytest
from helpers import make_dataset, prepare_run, run_worker
from hypothesis import given, settings
from hypothesis import strategies as st

from blocknas.config.job_file import make_config
from blocknas.launch.slurm import sbatch
from blocknas.launch.slurm.commands import QueuedJob
from blocknas.launch.slurm.job_specs import ArrayTask, ArrayTaskSpec, JobSpec
from blocknas.launch.slurm.plan import plan_submission
from blocknas.launch.slurm.site import SubmitLimits, apply_site_defaults
from blocknas.storage.run_directory import RunDirectory, WorkDirectory


@pytest.fixture(scope="module")
def nested_run(tmp_path_factory):
    arrays = make_dataset(subject_count=87, windows_per_subject=2)
    return prepare_run(tmp_path_factory.mktemp("nested") / "run", arrays, **{"protocol.kind": "nested"})


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    limits=st.builds(SubmitLimits, max_jobs=st.integers(3, 300), max_array_size=st.integers(1, 50)),
    workers_per_block=st.integers(1, 8),
    refits_per_task=st.integers(1, 30),
)
def test_plan_fits_limits_and_covers_all_work_once(nested_run, limits, workers_per_block, refits_per_task):
    updates = {"workers_per_block": workers_per_block, "refits_per_task": refits_per_task}
    config = nested_run.config.model_copy(update={"cluster": nested_run.config.cluster.model_copy(update=updates)})
    run = RunDirectory(nested_run.path, nested_run.manifest.model_copy(update={"job": config}))
    jobs = plan_submission(run, [], limits, use_managed_server=True, is_deployment=False).jobs

    tasks = [task for job in jobs for task in job.array_tasks]
    assert len(tasks) <= limits.max_jobs
    assert max(len(job.array_tasks) for job in jobs) <= limits.max_array_size
    searched_blocks = [block for job in jobs if job.kind == "search" for block in job.array_tasks[0].blocks]
    assert sorted(searched_blocks) == list(range(87))
    assert sorted(subject for task in tasks for subject in task.targets) == sorted(run.subjects)
    for job in jobs:
        if job.kind == "refit":
            refitted_blocks = {block for task in job.array_tasks for block in task.blocks}
            assert refitted_blocks == set(job.after_end[0].array_tasks[0].blocks)


def test_plan_skips_finished_and_queued_work(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(), **{"search.trials": 1})
    first_subjects, second_subjects = (list(block.test_subjects) for block in run.blocks)
    run_worker(run, first_subjects[:1])
    # The second block has no search job, so its pending refits would start too early.
    active_tasks = [
        ArrayTask(QueuedJob("7", "0", "", "PENDING", ""), "refit", [0], [first_subjects[1]]),
        ArrayTask(QueuedJob("8", "0", "", "PENDING", ""), "refit", [1], second_subjects),
        ArrayTask(QueuedJob("9", None, "", "PENDING", ""), "collect", [], []),
    ]
    plan = plan_submission(run, active_tasks, SubmitLimits(100, 100), use_managed_server=False, is_deployment=False)
    assert [(job.kind, job.array_tasks[0].targets) for job in plan.jobs] == [
        ("refit", [first_subjects[2]]),
        ("search", []),
        ("refit", second_subjects),
        ("collect", []),
    ]
    assert [job.id for job in plan.jobs_to_cancel] == ["8", "9"]
    assert plan.jobs[-1].after_end == ["7", *plan.jobs[:-1]]


def test_script_header_matches_snapshot():
    cluster_settings = {
        "partition": "gpu",
        "gpus": "a100:1",
        "time": "1-02:30",
        "setup": "module load apptainer",
        "sbatch": {"constraint": "ib&fast", "exclusive": True},
    }
    cluster = make_config({"cluster": cluster_settings}).cluster
    spec = JobSpec(name="bn-0-refit-0.1", kind="refit", work=[ArrayTaskSpec()])
    header = sbatch.format_script_header(WorkDirectory("/scratch/my run"), cluster, spec, "afterany:12")
    assert header == Path(__file__).with_name("refit.sbatch").read_text().splitlines()


def get_sbatch_options(kind="refit", **cluster_settings):
    cluster = apply_site_defaults(make_config({"cluster": cluster_settings})).cluster
    spec = JobSpec(name="n", kind=kind, work=[ArrayTaskSpec()])
    options = {}
    for line in sbatch.format_script_header(WorkDirectory("/run"), cluster, spec, ""):
        key, _, value = line.removeprefix("#SBATCH --").partition("=")
        options[key] = value
    return options


@pytest.mark.parametrize("kind", ["refit", "collect"])
@pytest.mark.parametrize(
    "cluster_settings", [{"memory": False, "requeue": False}, {"sbatch": {"mem": False, "no_requeue": True}}]
)
def test_mem_and_requeue_can_be_omitted(kind, cluster_settings):
    assert {"mem", "requeue"} <= get_sbatch_options(kind).keys()
    assert not {"mem", "requeue"} & get_sbatch_options(kind, **cluster_settings).keys()


@pytest.mark.parametrize(
    ("user_options", "expected_gres"),
    [
        ({"gres": "scratch:10G"}, "gpu:1,scratch:10G"),
        ({"gres": "gpu:a40:2"}, "gpu:a40:2"),
        ({"gres": "gpumem:20G"}, "gpu:1,gpumem:20G"),
        ({"gpus_per_node": "1"}, None),
    ],
)
def test_user_gres_is_merged_with_gpu_request(user_options, expected_gres):
    assert get_sbatch_options(sbatch=user_options).get("gres") == expected_gres


def test_site_variables_fill_only_unset_settings(monkeypatch):
    for name, value in {"SBATCH_ACCOUNT": "lab", "SBATCH_PARTITION": "cpu", "SLURM_CLUSTERS": "remote"}.items():
        monkeypatch.setenv(name, value)
    options = get_sbatch_options("collect", partition="gpu")
    assert [options[key] for key in ("account", "partition", "clusters")] == ["lab", "gpu", "remote"]


@pytest.mark.parametrize(
    ("export", "expected_export"),
    [("ALL", "ALL"), ("NONE", "BLOCKNAS_DATABASE_URL"), ("PATH", "PATH,BLOCKNAS_DATABASE_URL")],
)
def test_database_url_is_always_exported(monkeypatch, export, expected_export):
    monkeypatch.setenv("BLOCKNAS_DATABASE_URL", "postgresql://me:secret@db/x")
    assert get_sbatch_options("collect", sbatch={"export": export})["export"] == expected_export


@pytest.mark.parametrize(
    ("time_limit", "expected_minutes"), [("90", 90), ("10:30", 11), ("04:00:00", 240), ("2-1", 2940), ("0-2:05", 125)]
)
def test_time_limit_follows_sbatch_syntax(time_limit, expected_minutes):
    assert sbatch.parse_time_limit(time_limit) == expected_minutes
