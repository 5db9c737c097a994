"""Real Slurm, PostgreSQL and Apptainer, as the user `nobody`, from a checkout whose path has spaces."""

import os
import re
import shlex
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from doc_commands import extract_code_blocks, write_eegmat_dataset
from helpers import (
    PROJECT_ROOT,
    QUICK_FLAGS,
    QUICK_SETTINGS,
    REAL_DATA_DIRECTORY,
    assert_same_result,
    make_dataset,
    requires_real_data,
    wait_until,
)
from slurm_site import (
    CLUSTER_MARKS,
    IMAGE_DIRECTORY,
    LOGIN_PYTHON,
    SLOW_SETTINGS,
    count_logged_fits,
    create_site,
    find_processes,
    format_toml_value,
    get_queued_job_ids,
    send_time_limit_signal,
    wait_for_active_jobs,
    wait_for_completion,
)

import blocknas
from blocknas.storage.run_directory import RunDirectory

pytestmark = CLUSTER_MARKS


@pytest.fixture(scope="module")
def site():
    with create_site() as created_site:
        yield created_site


@pytest.fixture(scope="module")
def reference_run(site, tmp_path_factory):
    return blocknas.run(site.root / "my data.npz", out=tmp_path_factory.mktemp("local") / "run", **SLOW_SETTINGS).path


def test_cluster_tutorial_commands_succeed(site):
    page = PROJECT_ROOT / "docs/tutorial-cluster.md"
    run_directory = site.root / "runs/eegmat"
    write_eegmat_dataset(site.root / "eegmat")
    # build-images.sh has built this image with `make image`.
    (site.root / "blocknas.sif").symlink_to(Path(IMAGE_DIRECTORY, "recipe"))
    quick_toml = "".join(f"{key} = {format_toml_value(value)}\n" for key, value in QUICK_SETTINGS.items())
    (site.root / "jobs/eegmat.toml").write_text(
        quick_toml + extract_code_blocks(page, "toml")[0].replace("my-project", "lab")
    )
    for command in re.findall(r"^    ((?:make (?!image|python)|\.venv).*)", page.read_text(), re.MULTILINE):
        if "status" in command:
            wait_for_completion(run_directory)
        output = site.run_command("bash", "-c", command, PYTHON=LOGIN_PYTHON)
        if "status" in command:
            assert "runs/eegmat/report.html" in output
    wait_for_completion(run_directory)
    assert len(blocknas.predict(run_directory / "model", site.root / "eegmat/Subject00_2.edf")) == 3


def test_submitted_analyses_match_local_analyses(site, tmp_path):
    run_directory = site.write_job_file("analyses", QUICK_SETTINGS | {"search.trials": 2})
    site.run_make("submit", "analyses")
    wait_for_completion(run_directory)
    local_copy = shutil.copytree(run_directory, tmp_path / "local")
    for command, option in (("permute", "--draws=2"), ("repeat", "--seeds=1")):
        site.run_command(".venv-login/bin/blocknas", command, run_directory, option, "--slurm")
    wait_for_completion(run_directory)
    blocknas.permute(local_copy, 2)
    expected = blocknas.repeat(local_copy, 1).summary
    actual = RunDirectory(run_directory).read_summary()
    assert actual["permutation"] == expected["permutation"]
    assert actual["repeat"] == expected["repeat"]


@requires_real_data
def test_submitted_run_matches_local_run_on_real_data(site, tmp_path):
    shutil.copy(REAL_DATA_DIRECTORY / "emg_small.npz", site.root)
    run_directory = site.write_job_file(
        "emg", {"device": "cpu", "data": "emg_small.npz", "cluster.workers_per_block": 2}
    )
    assert "#SBATCH --array=0-1" in site.run_make("submit", "emg", "ARGS=--dry-run")
    assert not run_directory.exists()
    site.run_make("submit", "emg")
    assert [len(get_queued_job_ids(run_directory, kind)) for kind in ("search", "refit", "collect")] == [10, 5, 1]
    assert all("_" in job_id for job_id in get_queued_job_ids(run_directory, "refit"))
    assert "refit 1 pending" in site.run_make("status", "emg")
    wait_for_completion(run_directory)
    assert_same_result(
        run_directory, blocknas.run(REAL_DATA_DIRECTORY / "emg_small.npz", out=tmp_path / "local", device="cpu")
    )
    assert not list(site.root.glob(".venv-login/lib/*/site-packages/torch"))
    password_file = run_directory / "database/password"
    assert password_file.stat().st_mode & 0o077 == 0
    password = password_file.read_bytes()
    assert not [path for path in run_directory.glob("slurm/**/*") if path.is_file() and password in path.read_bytes()]
    assert "Audit passed" in site.run_make("cli", "emg", f"IMAGE={IMAGE_DIRECTORY}/docker", "ARGS=audit 'my runs/emg'")
    assert "Nothing is missing" in site.run_make("submit", "emg")


def test_search_database_and_refit_jobs_requeue_at_time_limit(site, reference_run):
    run_directory = site.write_job_file("limits")
    site.run_make("submit", "limits")
    wait_until(lambda: count_logged_fits(run_directory, "search") >= 2)
    send_time_limit_signal(
        wait_for_active_jobs(run_directory, "search")[:1] + get_queued_job_ids(run_directory, "database")
    )
    wait_until(lambda: count_logged_fits(run_directory, "refit") >= 1, timeout=400)
    send_time_limit_signal(wait_for_active_jobs(run_directory, "refit"))
    wait_for_completion(run_directory)
    assert_same_result(run_directory, reference_run)
    assert sum("Requeueing" in path.read_text() for path in run_directory.glob("slurm/*.out")) >= 3


def test_run_recovers_from_killed_workers_database_restart_and_preemption(site, reference_run):
    run_directory = site.write_job_file("killed", **{"cluster.workers_per_block": 2, "cluster.gpus": "0"})
    site.run_make("submit", "killed")
    wait_until(lambda: count_logged_fits(run_directory, "search") >= 2)
    next(worker for worker in find_processes(run_directory, "worker_main work") if not worker.children()).kill()
    find_processes(run_directory, "bin/postgres")[0].send_signal(signal.SIGQUIT)  # PostgreSQL's immediate shutdown
    killed_id, *_, preempted_id = get_queued_job_ids(run_directory, "search", "RUNNING")
    subprocess.run(["scancel", "--full", "--signal=KILL", killed_id], check=True)
    subprocess.run(["scontrol", "requeue", preempted_id], check=True)
    wait_for_completion(run_directory)
    assert_same_result(run_directory, reference_run)


def test_workers_requeue_during_long_database_outage(site, reference_run):
    run_directory = site.write_job_file("outage", **{"cluster.database_wait_minutes": 0.25})
    site.run_make("submit", "outage")
    wait_until(lambda: count_logged_fits(run_directory, "search") >= 2)
    (database_id,) = get_queued_job_ids(run_directory, "database")
    subprocess.run(["scontrol", "requeuehold", database_id], check=True)
    wait_until(
        lambda: any("Requeueing" in path.read_text() for path in run_directory.glob("slurm/*.out")), poll_interval=0.5
    )
    subprocess.run(["scontrol", "release", database_id], check=True)
    wait_for_completion(run_directory)
    assert_same_result(run_directory, reference_run)


def test_worker_inherits_job_environment_and_watchdog_releases_held_job(site):
    temporary_directory = site.root / "job $tmp"
    setup = [f"export TMPDIR={shlex.quote(str(temporary_directory))}", 'mkdir -p "$TMPDIR"']
    run_directory = site.write_job_file("held", QUICK_SETTINGS | {"search.trials": 2}, **{"cluster.setup": setup})
    site.run_make("submit", "held")
    (collect_id,) = get_queued_job_ids(run_directory, "collect")
    Path(os.environ["SLURM_CONF"]).with_name("run").joinpath(f"fail-launch-{collect_id}").touch()

    def find_workers():
        return [
            process
            for process in find_processes(run_directory, "worker_main work")
            if process.name().startswith("python")
        ]

    environment = wait_until(find_workers)[0].environ()
    assert (environment["TMPDIR"], environment["ORT_DISABLE_TELEMETRY"]) == (str(temporary_directory), "1")
    assert environment["SLURM_JOB_ID"].isdecimal()

    def start_watchdog():
        (watchdog_id,) = get_queued_job_ids(run_directory, "watchdog", "PENDING")
        site.run_command("scontrol", "update", f"JobId={watchdog_id}", "StartTime=now")
        wait_until(lambda: watchdog_id not in get_queued_job_ids(run_directory), poll_interval=0.5)

    try:
        wait_until(lambda: "held" in site.run_command("squeue", "-h", "-j", collect_id, "-o", "%r"), poll_interval=0.5)
        assert f"Slurm holds job(s) {collect_id}" in site.run_make("status", "held")
        start_watchdog()
        assert len(list(run_directory.glob("slurm/jobs/*watchdog*"))) == 2  # it has submitted its successor
    finally:
        for node in site.run_command("sinfo", "-hN", "--states=drain", "--partition=gpu", "-o", "%N").split():
            subprocess.run(["scontrol", "update", f"NodeName={node}", "State=RESUME"], check=True)
    wait_for_completion(run_directory)


def test_apptainer_run_completes_without_slurm(site):
    container_command = ["apptainer", "run", "--bind", site.root, f"{IMAGE_DIRECTORY}/docker"]
    site.run_command(*container_command, "run", "--data", "my data.npz", "--out", "standalone", *QUICK_FLAGS)
    assert RunDirectory(site.root / "standalone").read_summary()["complete"]
    assert (site.root / "standalone/report.html").owner() == "nobody"


def test_concurrent_submissions_queue_once_and_cancelled_run_resumes(site, reference_run):
    run_directory = site.write_job_file("resubmit")
    site.run_make("submit", "resubmit", "ARGS=--dry-run")
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(site.run_make, ["submit"] * 2, ["resubmit"] * 2))
    assert sorted("queued already" in output for output in outputs) == [False, True]
    assert len(get_queued_job_ids(run_directory)) == 7  # database, 2 searches, 2 refits, collect and watchdog
    with pytest.raises(blocknas.BlocknasError, match="in Slurm"):
        blocknas.run(out=run_directory)
    unrelated_job_id = site.run_command("sbatch", "--parsable", "--hold", "--wrap", "true").strip()
    wait_until(lambda: count_logged_fits(run_directory, "search") >= 3)
    site.run_make("cancel", "resubmit")
    wait_until(lambda: not get_queued_job_ids(run_directory), poll_interval=0.5)
    assert site.run_command("squeue", "-h", "-j", unrelated_job_id, "-o", "%T") == "PENDING\n"
    site.run_command("scancel", unrelated_job_id)
    assert "CANCELLED" in site.run_make("status", "resubmit")
    site.run_make("submit", "resubmit")
    wait_for_completion(run_directory)
    assert_same_result(run_directory, reference_run)


def test_run_completes_on_site_without_memory_requests_or_requeueing(site, reference_run):
    run_directory = site.write_job_file("strict", **{"cluster.partition": "strict"})
    assert "--mem and --requeue are not allowed" in site.run_make("submit", "strict", succeeds=False)
    strict_settings = {"cluster.partition": "strict", "cluster.memory": False, "cluster.requeue": False}
    site.write_job_file("strict", **strict_settings, **{"cluster.sbatch.clusters": "test"})
    conflicting_variables = {
        "SBATCH_JOB_NAME": "x",
        "SBATCH_MEM_PER_NODE": "1G",
        "SQUEUE_STATES": "failed",
        "SBATCH_QOS": "few",
    }
    array_job_variables = {"SLURM_JOB_ID": "9", "SLURM_ARRAY_JOB_ID": "8", "SLURM_ARRAY_TASK_ID": "5"}
    site.run_make("submit", "strict", **conflicting_variables, **array_job_variables)
    assert "In progress" in site.run_make("status", "strict", **conflicting_variables)
    wait_until(lambda: count_logged_fits(run_directory, "search") >= 2)
    send_time_limit_signal(wait_for_active_jobs(run_directory, "search")[:1])
    wait_until(
        lambda: any("does not requeue" in path.read_text() for path in run_directory.glob("slurm/*.out")),
        poll_interval=0.5,
    )
    site.run_command("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--wait", "--wrap=true")
    wait_for_completion(run_directory)
    assert_same_result(run_directory, reference_run)
    assert "PREEMPTED" in site.run_command("sacct", "-X", "--partition=strict", "--format=state")
    assert set(site.run_command("sacct", "-nX", "--partition=strict", "--format=qos").split()) == {"few"}


@pytest.mark.parametrize(
    ("cluster_settings", "max_jobs"),
    [({}, 200), ({"account": "closed"}, 0), ({"qos": "few"}, 5), ({"account": "closed", "qos": "few"}, 5)],
)
def test_submit_limits_follow_account_and_qos(site, cluster_settings, max_jobs):
    site.run_command("make", ".venv-login/bin/.installed", f"PYTHON={LOGIN_PYTHON}")
    other_job_id = site.run_command("sbatch", "--parsable", "--hold", "--qos=few", "--wrap=true").strip()
    code = "from blocknas.launch.slurm.site import *; print(get_submit_limits(ClusterSettings(**%r), 'bn-'))"
    output = site.run_command(".venv-login/bin/python", "-c", code % cluster_settings)
    site.run_command("scancel", other_job_id)
    # The array size comes from max_array_tasks, which is below MaxArraySize.
    assert output == f"SubmitLimits(max_jobs={max_jobs}, max_array_size=100)\n"


def test_refused_submission_leaves_no_jobs(site):
    run_directory = site.write_job_file("refused", **{"cluster.partition": "nowhere", "cluster.cpu.partition": "gpu"})
    assert "nvalid partition" in site.run_make("submit", "refused", succeeds=False)
    wait_until(lambda: not get_queued_job_ids(run_directory), timeout=30, poll_interval=0.5)
    site.write_job_file("invalid", classes=["0", "7"])
    assert "there is no '7'" in site.run_make("submit", "invalid", succeeds=False)
    assert not (run_directory.parent / "invalid").exists()
    run_directory = site.write_job_file("small", **{"cluster.memory": "100M"})
    assert "Raise cluster.memory" in site.run_make("submit", "small", succeeds=False)
    assert not get_queued_job_ids(run_directory)


def test_missing_gpu_is_reported_and_all_jobs_end(site):
    run_directory = site.write_job_file("no_gpu", device="auto")
    site.run_make("submit", "no_gpu")
    wait_until(lambda: not get_queued_job_ids(run_directory), poll_interval=1)
    status = site.run_make("status", "no_gpu")
    assert "A GPU was asked for, but no NVIDIA device is visible" in status
    assert Path(status.split("log: ")[1].split("\n")[0]).is_file()


def test_doctor_reports_each_check(site):
    site.write_job_file("doctor", device="auto")
    report = site.run_make("doctor", "doctor", succeeds=False)
    assert re.search("ok +database +reached a database job", report)
    assert re.search("FAILED +GPU", report)
    assert re.search(r"ok +memory +[\d.,]+ .B free", report)
    assert re.search("ok +fast step", report)


def test_custom_space_runs_and_deploys_with_definition_file_image_and_external_server(site, postgres_url):
    sif_settings = {
        "cluster.image": Path(IMAGE_DIRECTORY, "recipe.sif"),
        "cluster.apptainer_args": ["--unsquash"],
        "cluster.binds": [f"{IMAGE_DIRECTORY}/recipe/opt/blocknas:/opt/blocknas"],
    }
    site.write_job_file("sif", **sif_settings)
    assert "Nothing was queued" in site.run_make("submit", "sif", "ARGS=--dry-run")
    image = {"cluster.image": Path(IMAGE_DIRECTORY, "recipe")}
    run_directory = site.write_job_file(
        "custom", QUICK_SETTINGS, **{"search.space": "own_space.py:build", "cluster.max_jobs": 4}, **image
    )
    site.run_make("submit", "custom", BLOCKNAS_DATABASE_URL=postgres_url, SBATCH_EXPORT="NONE")
    assert len(get_queued_job_ids(run_directory)) <= 4
    wait_for_completion(run_directory)
    site.run_command(".venv-login/bin/blocknas", "deploy", "--slurm", run_directory, BLOCKNAS_DATABASE_URL=postgres_url)
    wait_for_completion(run_directory)
    assert not (run_directory / "database").exists()
    assert not (run_directory / "study.db").exists()
    assert len(blocknas.predict(run_directory / "model", make_dataset()["X"])) == 144
