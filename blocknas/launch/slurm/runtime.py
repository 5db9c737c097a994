"""Finding the container runtime and building the image. `make image` runs this with only the standard library."""

import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from blocknas.errors import BlocknasError

MIN_RUNTIME_VERSIONS = {"Apptainer": (1, 2), "SingularityCE": (4, 0)}  # the first releases with --build-arg
SUBUID_FILE = Path("/etc/subuid")
# The unpacked image, plus the wheels or the compressed image, which exist one after the other.
CUDA_BUILD_BYTES = 12 * 10**9
CPU_BUILD_BYTES = 4 * 10**9
_TMPDIR_VARIABLES = ("APPTAINER_TMPDIR", "SINGULARITY_TMPDIR")


def find_container_runtime() -> str:
    program = shutil.which("apptainer") or shutil.which("singularity")
    if program is None:
        raise BlocknasError(
            "Neither apptainer nor singularity is on PATH. If a module provides it, load it, in cluster.setup too."
        )
    return program


def check_runtime_version(program: str) -> str:
    """Return the name and version of `program`, or raise BlocknasError if it is older than MIN_RUNTIME_VERSIONS."""
    version_output = subprocess.run([program, "--version"], capture_output=True, text=True).stdout.strip()
    # The file name does not identify the runtime, because `singularity` is often a symlink to Apptainer.
    runtime_name = "Apptainer" if "apptainer" in version_output.lower() else "SingularityCE"
    match = re.search(r"(\d+)\.(\d+)\S*", version_output)
    if match is None or (int(match[1]), int(match[2])) < MIN_RUNTIME_VERSIONS[runtime_name]:
        required = " or ".join(f"{name} {major}.{minor}" for name, (major, minor) in MIN_RUNTIME_VERSIONS.items())
        raise BlocknasError(
            f"{program} is {version_output or 'of an unknown version'}; blocknas needs {required}, or newer."
        )
    return f"{runtime_name} {match[0]}"


def _has_subuid_range() -> bool:
    if not SUBUID_FILE.exists():
        return False
    user_id = os.getuid()
    prefixes = (f"{user_id}:", f"{pwd.getpwuid(user_id).pw_name}:")
    return any(line.startswith(prefixes) for line in SUBUID_FILE.read_text().splitlines())


def make_image_build_command(program: str, arguments: list[str]) -> list[str]:
    """Apptainer selects an unprivileged build mode automatically. SingularityCE needs --fakeroot, --remote or proot."""
    is_apptainer = check_runtime_version(program).startswith("Apptainer")
    has_build_mode = "--remote" in arguments or "--fakeroot" in arguments
    if is_apptainer or has_build_mode or os.getuid() == 0:
        return [program, "build", *arguments]
    if _has_subuid_range():
        return [program, "build", "--fakeroot", *arguments]
    if shutil.which("proot"):
        return [program, "build", *arguments]
    raise BlocknasError(
        f"Without root, SingularityCE builds only with `proot` on PATH or an entry for your user in {SUBUID_FILE}. "
        "Provide either, or run `make image` on another Linux machine and copy the image."
    )


def choose_build_directory(output_directory: Path, required_bytes: int) -> Path:
    """Return a directory with `required_bytes` free for the unpacked image.

    A directory named in APPTAINER_TMPDIR or SINGULARITY_TMPDIR is the only candidate. Otherwise the system's temporary
    directory is preferred to `output_directory`, which is often on a network file system.
    """
    configured = [Path(os.environ[name]) for name in _TMPDIR_VARIABLES if os.environ.get(name)]
    candidates = configured[:1] or [Path(tempfile.gettempdir()), output_directory]
    problems = []
    for directory in candidates:
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            problems.append(f"{directory} is not a writable directory")
            continue
        free_bytes = shutil.disk_usage(directory).free
        if free_bytes >= required_bytes:
            return directory
        problems.append(f"{directory} has {free_bytes / 1e9:.1f} GB free")
    raise BlocknasError(
        f"The build needs {required_bytes / 1e9:.0f} GB of temporary space, but {' and '.join(problems)}. "
        "Name a directory with that much: make image APPTAINER_TMPDIR=/path/to/scratch"
    )


def build_image(program: str, arguments: list[str]) -> int:
    """Run `program build` and return its exit code. `arguments` ends with the image and the definition file."""
    command = make_image_build_command(program, arguments)
    required_bytes = CPU_BUILD_BYTES if "CUDA=cpu" in arguments else CUDA_BUILD_BYTES
    parent = choose_build_directory(Path(arguments[-2]).absolute().parent, required_bytes)
    with tempfile.TemporaryDirectory(prefix="blocknas-build-", dir=parent, ignore_cleanup_errors=True) as directory:
        environment = os.environ | dict.fromkeys(_TMPDIR_VARIABLES, os.path.abspath(directory))
        return subprocess.run(command, env=environment).returncode


if __name__ == "__main__":
    try:
        sys.exit(build_image(sys.argv[1], sys.argv[2:]))
    except (BlocknasError, OSError) as error:
        sys.exit(f"Error: {error}")
