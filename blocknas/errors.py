"""The exception for errors that users can act on, and the formatting of messages."""

import logging
import re
from collections.abc import Iterable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def escape_control_characters(text: str) -> str:
    """Replace the characters that a terminal would interpret, except newlines, with their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


class BlocknasError(Exception):
    """Invalid input or a failed job. The message names the cause and needs no traceback."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas, followed by the number of omitted items."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix
