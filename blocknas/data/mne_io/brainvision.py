"""What MNE does not report of a BrainVision recording: missing samples, and units in unusual spellings."""

import re
from pathlib import Path
from typing import Any

from blocknas.data.labels import decode_text

BRAINVISION_SUFFIXES = (".vhdr", ".ahdr")
_BYTES_PER_VALUE = {"INT_16": 2, "INT_32": 4, "IEEE_FLOAT_32": 4}


class BrainVisionHeader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._text = decode_text(path.read_bytes())

    def _get_value(self, key: str) -> str:
        match = re.search(rf"^{key}\s*=\s*(\S+)", self._text, re.MULTILINE | re.IGNORECASE)
        return match[1] if match else ""

    def get_units(self) -> dict[str, str]:
        """A channel's line holds its name, its reference, its resolution and its unit."""
        return dict(re.findall(r"^Ch\d+=([^,\n]*),[^,\n]*,[^,\n]*,([^,\r\n]*)", self._text, re.MULTILINE))

    def is_truncated(self, raw: Any) -> bool:
        """MNE infers the length from the size of the data file, whatever the header says."""
        if raw.n_times < int(self._get_value("DataPoints") or 0):
            return True
        if self._get_value("DataFormat").upper() != "BINARY":
            return False
        # A V-Amp stores one channel more than its header lists.
        channel_count = len(raw.ch_names) + (self._path.suffix.lower() == ".ahdr")
        sample_bytes = channel_count * _BYTES_PER_VALUE[self._get_value("BinaryFormat")]
        return Path(raw.filenames[0]).stat().st_size % sample_bytes > 0
