"""The temporary files in which an import buffers data that may not fit in memory."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedRandom

from blocknas.errors import BlocknasError


@contextmanager
def create_temporary_file() -> Iterator[BufferedRandom]:
    """Yield a file without a name. A memory map of it remains valid after it is closed."""
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise BlocknasError(
            f"The data cannot be buffered in {tempfile.gettempdir()}: {error.strerror}. Free some space, or set "
            "TMPDIR to a larger directory."
        ) from None
