"""The CPU and memory limits of this process's control groups, in cgroup v1 and v2.

Slurm sets a job's limit on an ancestor of the task's own cgroup, so every level up to the mount point is read.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

PROCESS_DIRECTORY = Path("/proc/self")
# The limit's file, the usage's file, and the prefix of the hierarchical counters in memory.stat: v2, then v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
# The files that hold the quota and the period: v2, then v1.
_CPU_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def _read_process_file(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []


@cache  # parsing the mounts takes milliseconds, and an import checks its memory for each recording
def _find_directories(process_directory: Path, controller: str) -> list[Path]:
    """Return the directories of this process's cgroup for `controller` and of its visible ancestors."""
    cgroup_paths = {}
    directories = []
    for line in _read_process_file(process_directory / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers:
            cgroup_paths["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            cgroup_paths["cgroup"] = PurePosixPath(path)
    for line in _read_process_file(process_directory / "mountinfo"):
        mount_fields, _, file_system_fields = line.partition(" - ")
        file_system, *_, options = file_system_fields.split()
        if file_system not in cgroup_paths or (file_system == "cgroup" and controller not in options.split(",")):
            continue
        mount_root, mount_point = mount_fields.split()[3:5]
        cgroup_path = cgroup_paths[file_system]
        for level in (cgroup_path, *cgroup_path.parents):
            if level.is_relative_to(mount_root):
                directories.append(Path(mount_point, level.relative_to(mount_root)))
    return directories


def get_memory_headrooms() -> list[int]:
    """Return the bytes left under each memory limit. The page cache counts as free, since the kernel reclaims it."""
    headrooms = []
    for directory in _find_directories(PROCESS_DIRECTORY, "memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            # The files of the other cgroup version are absent, and the limit "max" is no integer.
            with suppress(OSError, ValueError):
                limit = int((directory / limit_file).read_text())
                usage = int((directory / usage_file).read_text())
                counters = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
                page_cache = sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                headrooms.append(max(0, limit - max(0, usage - page_cache)))
    return headrooms


def get_cpu_quotas() -> list[int]:
    """Return each CPU quota as a number of whole cores, at least 1."""
    core_counts = []
    for directory in _find_directories(PROCESS_DIRECTORY, "cpu"):
        for filenames in _CPU_FILES:
            with suppress(OSError, ValueError):
                text = " ".join((directory / filename).read_text() for filename in filenames)
                quota, period = map(int, text.split())
                if quota > 0:
                    core_counts.append(max(1, quota // period))
    return core_counts
