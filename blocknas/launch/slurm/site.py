"""A site's settings: defaults from SBATCH_* variables, and limits on the array size and the number of queued jobs."""

import os
import pwd
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from blocknas.config.cluster import ClusterSettings, ResourceSettings
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.slurm.commands import SlurmClient

DEFAULT_MAX_ARRAY_SIZE = 1001


@dataclass(frozen=True)
class SubmitLimits:
    max_jobs: int  # the number of jobs that this run may have in the queue, counting each array task
    max_array_size: int


def _read_sbatch_variables(*option_names: str) -> dict[str, str]:
    values = {name: os.environ.get(f"SBATCH_{name.upper()}") for name in option_names}
    return {name: value for name, value in values.items() if value}


def apply_site_defaults(config: ExperimentConfig) -> ExperimentConfig:
    """Fill unset cluster settings from the SBATCH_* variables that select where a job runs.

    sbatch would let these variables override the script. Here the config takes precedence.
    """
    cluster = config.cluster
    settings = cluster.model_dump()
    for name, value in _read_sbatch_variables("partition", "account", "qos").items():
        settings[name] = settings[name] or value
    default_options = _read_sbatch_variables("clusters", "reservation", "constraint", "wckey")
    if os.environ.get("SLURM_CLUSTERS"):
        default_options.setdefault("clusters", os.environ["SLURM_CLUSTERS"])
    settings["sbatch"] = default_options | cluster.sbatch
    settings["cpu"]["sbatch"] = _read_sbatch_variables("reservation", "wckey") | cluster.cpu.sbatch
    try:
        return config.model_copy(update={"cluster": ClusterSettings.model_validate(settings)})
    except ValueError:
        raise BlocknasError("An SBATCH_* variable has a line break, or names several clusters.") from None


def _parse_scontrol_fields(output: str) -> dict[str, str]:
    return dict(re.findall(r"(\w+) *= ?(\S*)", output))


def _query_accounting(slurm: SlurmClient, entity: str, fields: str, *conditions: str) -> list[dict[str, str]]:
    """Return the rows of `sacctmgr show`, with the comma-separated `fields` as keys."""
    output = slurm.run_command("sacctmgr", "-nP", "show", entity, *conditions, f"format={fields}")
    return [dict(zip(fields.split(","), line.split("|"), strict=False)) for line in output.splitlines()]


def _find_partition(slurm: SlurmClient, partition_names: str | None) -> dict[str, str]:
    """Return the fields of the first of the comma-separated `partition_names`, or else of the default partition."""
    for line in slurm.run_command("scontrol", "--all", "--oneliner", "show", "partition").splitlines():
        partition = _parse_scontrol_fields(line)
        if partition_names:
            is_match = partition.get("PartitionName") == partition_names.split(",")[0]
        else:
            is_match = partition.get("Default") == "YES"
        if is_match:
            return partition
    return {}


def _iter_accounting_limits(
    slurm: SlurmClient, resources: ResourceSettings, cluster_name: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield each submit limit on a job with these `resources`, with the squeue filters of the jobs that it counts."""
    user = pwd.getpwuid(os.getuid()).pw_name
    user_conditions = (f"user={user}", f"cluster={cluster_name}")
    partition = _find_partition(slurm, resources.partition)
    partition_name = partition.get("PartitionName", "")
    account = resources.account
    if not account:
        user_rows = _query_accounting(slurm, "user", "defaultaccount", *user_conditions)
        account = user_rows[0].get("defaultaccount") if user_rows else None

    # sacctmgr includes inherited limits. An association for the partition takes precedence over the general one.
    fields = "partition,maxsubmit,grpsubmit,defaultqos,qos"
    associations = _query_accounting(slurm, "association", fields, *user_conditions, f"account={account}")
    association_by_partition = {row["partition"]: row for row in associations}
    association = association_by_partition.get(partition_name) or association_by_partition.get("")
    if association is None:
        return
    user_filter = f"--user={user}"
    account_filter = f"--account={account}"
    association_filters = [user_filter, account_filter]
    if association["partition"]:
        association_filters.append(f"--partition={association['partition']}")

    only_allowed_qos = association["qos"] if "," not in association["qos"] else None
    job_qos_name = resources.qos or association["defaultqos"] or only_allowed_qos or "normal"
    qos_rows = _query_accounting(slurm, "qos", "name,flags,maxsubmitpu,maxsubmitpa,grpsubmit")
    qos_by_name = {row["name"]: row for row in qos_rows}
    job_qos = qos_by_name.get(job_qos_name, {})
    partition_qos = qos_by_name.get(partition.get("QoS", ""), {})
    qos_levels = [(partition_qos, f"--partition={partition_name}"), (job_qos, f"--qos={job_qos_name}")]
    if "OverPartQOS" in job_qos.get("flags", ""):
        qos_levels.reverse()

    for qos_field, owner_filters, association_field in (
        ("maxsubmitpu", [user_filter], "maxsubmit"),
        ("maxsubmitpa", [account_filter], ""),
        ("grpsubmit", [], "grpsubmit"),
    ):
        candidates = [(qos.get(qos_field, ""), [*owner_filters, qos_filter]) for qos, qos_filter in qos_levels]
        candidates.append((association.get(association_field, ""), association_filters))
        # Slurm applies the first level that sets a limit, even if a later level sets a lower one.
        for limit, filters in candidates:
            if limit.isdigit():
                yield int(limit), filters
                break


def get_submit_limits(cluster: ClusterSettings, prefix: str) -> SubmitLimits:
    """Return the limits of the run whose job names start with `prefix`. Limits that cannot be queried are ignored."""
    slurm = SlurmClient(cluster.name)
    max_jobs = cluster.max_jobs
    max_array_size = DEFAULT_MAX_ARRAY_SIZE
    with suppress(BlocknasError):
        slurm_config = _parse_scontrol_fields(slurm.run_command("scontrol", "show", "config"))
        max_array_size = int(slurm_config.get("MaxArraySize", max_array_size))
        # MaxArraySize bounds the indices of an array, and max_array_tasks their number.
        match = re.search(r"\bmax_array_tasks=(\d+)", slurm_config.get("SchedulerParameters", ""), re.IGNORECASE)
        if match:
            max_array_size = min(max_array_size, int(match[1]))
        if "limits" in slurm_config.get("AccountingStorageEnforce", ""):
            for limit, filters in _iter_accounting_limits(slurm, cluster, slurm_config["ClusterName"]):
                other_job_count = sum(not job.name.startswith(prefix) for job in slurm.list_jobs(*filters))
                max_jobs = min(max_jobs, max(0, limit - other_job_count))
    return SubmitLimits(max_jobs, max_array_size)
