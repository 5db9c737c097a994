"""Label normalization: missing values, --ignore, --rename, and detection of one label in two spellings."""

import re
import unicodedata
from collections.abc import Sequence

from blocknas.data.import_log import ImportLog
from blocknas.data.options import ImportOptions
from blocknas.errors import BlocknasError

NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_ALWAYS_MISSING = {"", "nan", "<na>", "nat"}
# R, spreadsheets and databases write these into empty cells.
_MISSING_IN_TABLES = {"na", "n/a", "#n/a", "null"}
_MISSING_AMONG_NUMBERS = {*_MISSING_IN_TABLES, "none", "-", "?", "."}


def normalize_text(text: str) -> str:
    """Strip whitespace and invisible characters, and write whole numbers plainly: `1.0` and `1.000e+00` become `1`."""
    text = unicodedata.normalize("NFC", text).strip("\0\ufeff\u200b").strip()
    if re.fullmatch(r"-?\d\.\d+[eE][+-]\d\d", text):
        text = repr(float(text))
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", text)


def decode_text(content: bytes) -> str:
    """Decode UTF-8, or else Latin-1, which recorders on Windows write whatever their format prescribes."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("latin-1")


def get_missing_mask(texts: Sequence[str], in_table: bool = False) -> list[bool]:
    """Flag the missing values in `texts`. `None` is missing among numbers, and a valid value among words."""
    lowercase_texts = [text.lower() for text in texts]
    values = [text for text in lowercase_texts if text not in _ALWAYS_MISSING | _MISSING_AMONG_NUMBERS]
    missing_values = set(_ALWAYS_MISSING)
    if values and all(map(NUMBER_PATTERN.fullmatch, values)):
        missing_values |= _MISSING_AMONG_NUMBERS
    elif in_table:
        missing_values |= _MISSING_IN_TABLES
    return [text in missing_values for text in lowercase_texts]


def _get_comparison_key(label: str) -> str:
    """Return a key that ignores case, word separators and number format. Single letters remain case-sensitive."""
    label = unicodedata.normalize("NFKC", label)
    if NUMBER_PATTERN.fullmatch(label):
        # A float cannot represent longer numbers exactly.
        return repr(float(label.replace(",", "."))) if len(label) < 16 else label
    if len(label) == 1:
        return label
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", label.casefold().rstrip("."))


class LabelResolver:
    """Applies --rename and --ignore to all labels of one import, and rejects a label in two spellings."""

    def __init__(self, options: ImportOptions) -> None:
        self._renames = {normalize_text(old): normalize_text(new) for old, new in options.rename.items()}
        self._ignored_by_key = {_get_comparison_key(normalize_text(label)): label for label in options.ignore}
        self._is_inference = bool(options.model_input)
        self._label_by_key: dict[str, str] = {}
        self._seen_keys: set[str] = set()

    def is_ignored(self, text: str) -> bool:
        """Whether --ignore names the label, before or after --rename."""
        original = normalize_text(text)
        keys = {_get_comparison_key(original), _get_comparison_key(self._renames.get(original, original))}
        self._seen_keys.update(keys)
        return not keys.isdisjoint(self._ignored_by_key)

    def resolve_labels(self, texts: Sequence[str], source_name: object, in_table: bool = True) -> list[str | None]:
        """Return each label as it is stored: an empty string if it is missing, and None if it is ignored."""
        originals = [normalize_text(text) for text in texts]
        labels = [self._renames.get(original, original) for original in originals]
        resolved_labels: list[str | None] = []
        for original, label, is_missing in zip(originals, labels, get_missing_mask(labels, in_table), strict=True):
            if self.is_ignored(original):
                resolved_labels.append(None)
            elif is_missing:
                resolved_labels.append("")
            else:
                first_spelling = self._label_by_key.setdefault(_get_comparison_key(label), label)
                if label != first_spelling:
                    raise BlocknasError(
                        f"{source_name} has the label {label!a} beside {first_spelling!a}. Use one spelling, or "
                        f'merge them with --rename "{label}={first_spelling}".'
                    )
                resolved_labels.append(label)
        return resolved_labels

    def log_unused_options(self, import_log: ImportLog) -> None:
        if self._is_inference:
            return
        for option_name, labels in (("ignore", self._ignored_by_key.values()), ("rename", self._renames)):
            for label in labels:
                if _get_comparison_key(normalize_text(label)) not in self._seen_keys:
                    import_log.add_message(f"--{option_name} names {label!r}, which is no label of the data.")
