"""Reading and writing records: JSON files with an atomic write, a checksum and a format version."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError

from blocknas.errors import BlocknasError
from blocknas.storage.atomic_files import compute_sha256, read_file, refresh_directory_cache, write_file_atomically

# The last field of a record is the SHA-256 of all bytes before it.
_HASH_FIELD_PATTERN = re.compile(rb',"record_sha256":"([^"]*)"}\Z')
_MAX_HASH_FIELD_BYTES = 100


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class HashedRecord(Record):
    """A record that is corrupt without its hash, unless it is of format 1, which had no hashes."""

    # A key that every later format writes and format 1 did not. None for a record type that format 1 lacks.
    format_2_key: ClassVar[str | None] = None


class CorruptRecordError(BlocknasError):
    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} is damaged: {reason}.")


def _requires_hash(content: bytes, record_type: type[Record]) -> bool:
    if not issubclass(record_type, HashedRecord):
        return False
    return record_type.format_2_key is None or record_type.format_2_key in json.loads(content)


def read_record[R: Record](path: Path, record_type: type[R]) -> R | None:
    """Return None if `path` does not exist. Raise CorruptRecordError if its hash or its content is invalid."""
    if not path.exists():
        refresh_directory_cache(path.parent)
    try:
        content = read_file(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    hash_match = _HASH_FIELD_PATTERN.search(content, max(0, len(content) - _MAX_HASH_FIELD_BYTES))
    if hash_match and compute_sha256(content[: hash_match.start()]).encode() != hash_match[1]:
        raise CorruptRecordError(path, "it does not match its hash")
    try:
        record = record_type.model_validate_json(content)
    except ValidationError as error:
        raise CorruptRecordError(path, error.errors()[0]["msg"]) from None
    if not hash_match and _requires_hash(content, record_type):
        raise CorruptRecordError(path, "its hash is missing")
    return record


def read_versioned_record[R: Record](path: Path, record_type: type[R], max_version: int) -> R | None:
    """Check the `format` key before `read_record`, because a record of a newer format may fail validation."""
    with suppress(OSError, ValueError, AttributeError, RecursionError):  # `read_record` reports these
        check_format_version(path, json.loads(read_file(path)).get("format"), max_version)
    return read_record(path, record_type)


def write_record(path: Path, record: BaseModel) -> None:
    text = record.model_dump_json()
    if isinstance(record, Record):
        body = text.removesuffix("}")
        text = f'{body},"record_sha256":"{compute_sha256(body.encode())}"}}'
    write_file_atomically(path, text)


def check_format_version(path: Path | str, version: object, max_version: int) -> None:
    if not isinstance(version, int) or version > max_version:
        raise BlocknasError(
            f"{path} has format {version}, and this blocknas reads up to {max_version}. Upgrade blocknas."
        )
