"""Parsing physical units, whatever their spelling. All readers and all comparisons of units use this module."""

import re
import unicodedata
from functools import cache
from typing import NamedTuple

_PREFIX_FACTORS = {
    "kilo|k": 1e3,
    "milli|m": 1e-3,
    # After the letters: UTF-8 and Shift JIS read as Latin-1, and the character that replaces an undecodable byte.
    "micro|mikro|mc|u|μ|âμ|î1⁄4|\x83ê|\ufffd": 1e-6,
    "nano|n": 1e-9,
    "pico|p": 1e-12,
    "femto|f": 1e-15,
    "": 1.0,
}
_BASE_UNITS = {
    "v|volts?": "V",
    "s|siemens|mhos?": "S",
    "t|tesla": "T",
    "g": "g",
    "pa|pascal": "Pa",
    "ohms?|ω": "Ohm",
    "(°|â°|o|deg(rees?)?)?c(elsius)?": "°C",
    "%|percent": "%",
}


class Unit(NamedTuple):
    factor: float  # of the SI prefix
    base: str


@cache
def parse_unit(text: str) -> Unit | None:
    """Parse `mV`, `uv`, `[µV]` or `microVolts`. Return None if the base unit is unknown."""
    text = re.sub(r"[\s._\[\]()\0]", "", unicodedata.normalize("NFKC", text))
    for base_pattern, base in _BASE_UNITS.items():
        for prefix_pattern, factor in _PREFIX_FACTORS.items():
            if re.fullmatch(f"({prefix_pattern})({base_pattern})", text.lower()):
                # `MV` is millivolts in upper case, but `MOhm` and `MPa` are what they say.
                is_mega = base in ("Ohm", "Pa") and re.match("M[^iIcC]", text)
                return Unit(1e6 if is_mega else factor, base)
    return None


def compute_conversion_factor(unit: str, target_unit: str) -> float | None:
    """Return the multiplier from `unit` to `target_unit`, or None if they measure different quantities."""
    source = parse_unit(unit)
    target = parse_unit(target_unit)
    if source and target:
        return source.factor / target.factor if source.base == target.base else None
    texts = {unicodedata.normalize("NFKC", text).replace("μ", "u").replace(" ", "") for text in (unit, target_unit)}
    return 1.0 if len({text.casefold() for text in texts}) == 1 else None
