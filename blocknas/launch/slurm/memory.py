"""Checking before submission that a training job's memory request is enough for a worker."""

import math
import re

from blocknas.config.cluster import ClusterSettings
from blocknas.config.host_resources import format_byte_size
from blocknas.config.settings import ExperimentConfig
from blocknas.errors import BlocknasError
from blocknas.launch.resource_needs import CPU_PROCESS_BYTES

_UNIT_BYTES = {"K": 2**10, "M": 2**20, "": 2**20, "G": 2**30, "T": 2**40}


def parse_memory_size(size: object) -> int | None:
    """Return the bytes of an sbatch size such as `8G`. `0` means the whole node, and gives None like any other text."""
    match = re.fullmatch(r"(\d+)([KMGT]?)B?", str(size).upper())
    if match is None:
        return None
    return int(match[1]) * _UNIT_BYTES[match[2]] or None


def get_requested_memory(cluster: ClusterSettings) -> int | None:
    """Return the bytes that a training job requests, or None if they depend on the site or the node."""
    options = cluster.sbatch
    if options.get("mem-per-gpu"):
        return None
    if not options.get("mem-per-cpu"):
        return parse_memory_size(options.get("mem", cluster.memory))
    bytes_per_cpu = parse_memory_size(options["mem-per-cpu"])
    cpu_count = str(options.get("cpus-per-task", cluster.cpus))
    if bytes_per_cpu is None or not cpu_count.isdecimal() or options.get("cpus-per-gpu") or options.get("exclusive"):
        return None
    return bytes_per_cpu * int(cpu_count)


def check_memory_request(config: ExperimentConfig, data_bytes: int) -> None:
    """Raise BlocknasError if a worker that needs `data_bytes` for its batches would exceed the job's request."""
    requested_bytes = get_requested_memory(config.cluster)
    required_bytes = data_bytes + CPU_PROCESS_BYTES
    if requested_bytes is not None and required_bytes > requested_bytes:
        suggested_gibibytes = math.ceil(1.25 * required_bytes / 2**30)
        raise BlocknasError(
            f"A worker needs {format_byte_size(required_bytes)} of memory, and its job requests "
            f'{format_byte_size(requested_bytes)}. Raise cluster.memory to "{suggested_gibibytes}G".'
        )
