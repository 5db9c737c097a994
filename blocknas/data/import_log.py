"""The log of what an import skipped or assumed. It is shown to the user and saved as the store's `notes`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import SupportsInt

from blocknas.errors import format_list


def _format_count(count: int, item_type: str) -> str:
    return f"1 {item_type}" if count == 1 else f"{count:,} {item_type}s"


class ImportLog:
    def __init__(self) -> None:
        # Dicts with None as values are ordered sets. Skipped items are keyed by (item_type, reason).
        self._messages: dict[str, None] = {}
        self._skipped_names: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
        self._skipped_counts: Counter[tuple[str, str]] = Counter()
        self._skipped_events: dict[str, Counter[str]] = defaultdict(Counter)  # by reason, the count of each label

    def add_message(self, message: str) -> None:
        self._messages[message] = None

    def add_skipped_item(self, item_type: str, name: object, reason: str) -> None:
        """Record a skipped item that has a name, such as a column or a file."""
        self._skipped_names[item_type, reason][str(name)] = None

    def add_skipped_count(self, count: SupportsInt, item_type: str, reason: str) -> None:
        """Record skipped items that have no names, such as samples or windows."""
        self._skipped_counts[item_type, reason] += int(count)

    def add_skipped_events(self, labels: Iterable[str], reason: str) -> None:
        """Record events that give no window. `labels` has one entry per event."""
        self._skipped_events[reason].update(labels)

    def get_skipped_names(self) -> list[str]:
        unique_names: dict[str, None] = {}
        for names in self._skipped_names.values():
            unique_names.update(names)
        return list(unique_names)

    def format_messages(self) -> list[str]:
        messages = list(self._messages)
        for (item_type, reason), names in self._skipped_names.items():
            messages.append(f"Left out {_format_count(len(names), item_type)} ({format_list(names, 6)}): {reason}.")
        for (item_type, reason), count in self._skipped_counts.items():
            if count:
                messages.append(f"Left out {_format_count(count, item_type)}: {reason}.")
        for reason, counts in self._skipped_events.items():
            if counts:
                labels = format_list((label or "no label" for label in counts), 4)
                messages.append(f"Left out {_format_count(counts.total(), 'event')} ({labels}): {reason}.")
        return messages
