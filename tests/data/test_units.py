import pytest

from blocknas.data.units import compute_conversion_factor


@pytest.mark.parametrize(
    ("unit", "target_unit", "expected"),
    [
        *((unit, "V", 1e-6) for unit in ("uV", "UV", "µV", "μV", "ÂµV", "Î¼V", "\x83\xcaV", "[uV]", "micro Volts")),
        *((unit, "uV", 1e3) for unit in ("mV", "mv", "MV", "mVolt", "millivolts")),
        ("microsiemens", "nS", 1e3),
        ("MOhm", "kΩ", 1e3),
        ("fT", "pT", 1e-3),
        ("kPa", "Pa", 1e3),
        ("degC", "°C", 1),
        ("BPM", "bpm", 1),
        ("mV", "uS", None),
        ("mmHg", "kPa", None),
    ],
)
def test_conversion_factor(unit, target_unit, expected):
    assert compute_conversion_factor(unit, target_unit) == pytest.approx(expected)
