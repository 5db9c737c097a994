"""Writing and removing output files in a directory that users also write to.

An index in the directory holds the SHA-256 of each file that blocknas has written. Only a file that still matches
its entry is overwritten or deleted. Any other file with the name of an output, which a user has edited or a release
without the index has written, is first saved under `backups/<number>/`. Files with other names are not modified.
"""

import json
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from itertools import count
from pathlib import Path

from blocknas.errors import format_list
from blocknas.storage.atomic_files import compute_sha256, create_directory_atomically, write_file_atomically

log = logging.getLogger(__name__)

OWNED_FILES_INDEX_FILENAME = ".blocknas-files.json"
BACKUP_DIRECTORY = "backups"


class OwnedFiles:
    """The output files under `root`. A name is a POSIX path relative to `root`.

    Each instance uses at most one numbered backup directory, so create one instance per operation.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._digests = self._read_index()

    def write_files(self, contents: Mapping[str, str | bytes]) -> None:
        """Write each file atomically, in the order of `contents`."""
        encoded_contents = {
            name: value.encode() if isinstance(value, str) else value for name, value in contents.items()
        }
        modified_names = []
        for name, content in encoded_contents.items():
            path = self.root / name
            if path.is_file() and not self._is_unmodified(name, path) and path.read_bytes() != content:
                shutil.copy2(path, self._make_backup_path(name))
                modified_names.append(name)
        self._log_backup(modified_names)
        self._register({name: compute_sha256(content) for name, content in encoded_contents.items()})
        for name, content in encoded_contents.items():
            write_file_atomically(self.root / name, content)

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete the files that are unmodified, and move the others to the backup directory."""
        modified_names = []
        for name in names:
            path = self.root / name
            if self._is_unmodified(name, path):
                path.unlink(missing_ok=True)
            else:
                modified_names.append(name)
        self._log_backup(self.archive_files(modified_names))

    def archive_files(self, names: Iterable[str]) -> list[str]:
        """Move files or directories to the backup directory, modified or not. Return the names that existed."""
        existing_names = [name for name in names if (self.root / name).exists()]
        for name in existing_names:
            shutil.move(self.root / name, self._make_backup_path(name))
        return existing_names

    @contextmanager
    def replace_directory(self, name: str, reserved_names: Collection[str] = ()) -> Iterator[Path]:
        """Yield an empty directory whose files replace those of the subdirectory `name` if the block succeeds.

        The old directory is untouched until then. Files that a user has added to it move into the new one.
        `reserved_names` are all the file names that blocknas may write there: such a file is never carried over,
        even if the new directory lacks it.
        """
        target_directory = (self.root / name).resolve()
        previous_directory = target_directory.with_name(f".previous-{target_directory.name}")
        staged_directory = target_directory.with_name(f".staged-{target_directory.name}")
        self._finish_replacement(name, target_directory, previous_directory, reserved_names)
        shutil.rmtree(staged_directory, ignore_errors=True)
        with create_directory_atomically(staged_directory) as directory:
            yield directory
        self._register(
            {f"{name}/{path.name}": compute_sha256(path.read_bytes()) for path in staged_directory.iterdir()}
        )
        try:
            if target_directory.exists():
                target_directory.rename(previous_directory)
            staged_directory.rename(target_directory)
        finally:
            self._finish_replacement(name, target_directory, previous_directory, reserved_names)

    @property
    def names(self) -> list[str]:
        """The names of the files that blocknas has written, whether or not they still exist."""
        return list(self._digests)

    @cached_property
    def backup_directory(self) -> Path:
        candidates = (self.root / BACKUP_DIRECTORY / str(number) for number in count(1))
        return next(path for path in candidates if not path.exists())

    def _finish_replacement(
        self, name: str, target_directory: Path, previous_directory: Path, reserved_names: Collection[str]
    ) -> None:
        """Merge `previous_directory` into `target_directory`, or restore it if that is missing.

        This also completes a replacement whose process was killed.
        """
        if not previous_directory.exists():
            return
        if not target_directory.exists():
            previous_directory.rename(target_directory)
            return
        modified_names = []
        for path in sorted(previous_directory.iterdir()):
            entry_name = f"{name}/{path.name}"
            if self._is_unmodified(entry_name, path):
                path.unlink()
            elif path.name in reserved_names or (target_directory / path.name).exists():
                shutil.move(path, self._make_backup_path(entry_name))
                modified_names.append(entry_name)
            else:
                path.rename(target_directory / path.name)
        previous_directory.rmdir()
        self._log_backup(modified_names)

    def _read_index(self) -> dict[str, list[str]]:
        """A missing or corrupt index counts as empty, so that every existing file is backed up."""
        try:
            index = json.loads((self.root / OWNED_FILES_INDEX_FILENAME).read_bytes())
            return {name: list(digests) for name, digests in index.items()}
        except (FileNotFoundError, ValueError, TypeError, AttributeError):
            return {}

    def _register(self, digests: Mapping[str, str]) -> None:
        """Call before writing. The digest of the file on disk stays valid, in case the process is killed first."""
        self._digests = self._read_index()
        for name, digest in digests.items():
            path = self.root / name
            current_digests = [compute_sha256(path.read_bytes())] if self._is_unmodified(name, path) else []
            self._digests[name] = [digest, *current_digests]
        write_file_atomically(self.root / OWNED_FILES_INDEX_FILENAME, json.dumps(self._digests, indent=1))

    def _is_unmodified(self, name: str, path: Path) -> bool:
        return path.is_file() and compute_sha256(path.read_bytes()) in self._digests.get(name, ())

    def _make_backup_path(self, name: str) -> Path:
        path = self.backup_directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _log_backup(self, names: list[str]) -> None:
        if names:
            log.warning(
                "Saved in %s, because they were edited or an earlier release wrote them: %s.",
                self.backup_directory,
                format_list(names, 4),
            )
