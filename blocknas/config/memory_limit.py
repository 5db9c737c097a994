"""Clear errors under a memory limit from `ulimit`, where libraries fail in ways that do not name the cause."""

import errno
import re
import subprocess
import sys

from blocknas.config.host_resources import describe_process_limits
from blocknas.errors import BlocknasError

_IMPORT_TIMEOUT_SECONDS = 300  # a cold import from a network file system takes minutes
_ALLOCATION_FAILURE = re.compile(
    r"failed to map segment|cannot map zero-fill|(cannot|can't|unable to|failed to) allocate|can't start new thread"
    r"|bad_alloc|out of memory|malloc of size",
    re.IGNORECASE,
)


def check_import_fits(*module_names: str) -> None:
    """Under a memory limit, try the imports in a child process, since a native library may abort its process."""
    limit_description = describe_process_limits()
    unloaded_names = [name for name in module_names if name not in sys.modules]
    if not limit_description or not unloaded_names:
        return
    command = [sys.executable, "-P", "-c", f"import {', '.join(unloaded_names)}"]
    try:
        process = subprocess.run(command, capture_output=True, timeout=_IMPORT_TIMEOUT_SECONDS)
        has_failed = process.returncode != 0 and b"ModuleNotFoundError" not in process.stderr
    except subprocess.TimeoutExpired:
        has_failed = True
    if has_failed:
        raise BlocknasError(
            f"There is too little memory to load {' and '.join(unloaded_names)}.{limit_description} Raise that limit."
        )


def describe_memory_error(error: BaseException) -> str | None:
    """Return a message for the user if `error` or one of its causes is a failed allocation, or else None."""
    cause: BaseException | None = error
    while cause is not None and not _is_allocation_failure(cause):
        cause = cause.__cause__ or cause.__context__
    if cause is None:
        return None
    limit_description = describe_process_limits()
    detail = str(cause).strip().partition("\n")[0] or type(cause).__name__
    if limit_description:
        return f"Out of memory: {detail}.{limit_description} Raise that limit."
    return f"Out of memory: {detail}. Free some memory, or use fewer workers."


def _is_allocation_failure(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
        return True
    return not isinstance(error, BlocknasError) and bool(_ALLOCATION_FAILURE.search(str(error)))
