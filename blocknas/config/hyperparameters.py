"""The hyperparameters of a search space, and a job's overrides of their domains and defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from blocknas.errors import format_list

ParamValue = bool | int | float | str
Params = dict[str, ParamValue | None]  # a user's categorical may offer None


@dataclass(frozen=True)
class LogUniformRange:
    """A closed interval that is sampled on a logarithmic scale."""

    low: float
    high: float

    def __contains__(self, value: ParamValue) -> bool:
        return not isinstance(value, str) and self.low <= value <= self.high


_POSITIVE_NUMBERS = LogUniformRange(1e-30, 1e30)


@dataclass(frozen=True)
class Hyperparameter:
    domain: tuple[ParamValue, ...] | LogUniformRange
    default: ParamValue
    unbounded: bool = False  # a job may request any positive number
    opt_in_choices: tuple[ParamValue, ...] = ()  # searched only if a job requests them
    fixed_by_default: bool = False  # constant, and absent from a trial's params, unless a recipe or a job overrides it

    def restrict_domain(self, key: str, requested: LogUniformRange | list[ParamValue]) -> "Hyperparameter":
        """Return a copy with the `requested` domain, and with its value nearest to `default` as the default.

        Raise ValueError, which names the job key `key`, if `requested` is not allowed.
        """
        if isinstance(requested, LogUniformRange) and not 0 <= requested.low <= requested.high:
            raise ValueError(f"{key} needs 0 ≤ low ≤ high")
        if isinstance(self.domain, tuple) and not self.unbounded:
            allowed_choices = tuple(dict.fromkeys(self.domain + self.opt_in_choices))
            choices = tuple(value for value in allowed_choices if value in requested)
            allowed_description = format_list(allowed_choices, 12)
        elif isinstance(requested, LogUniformRange) and requested.low > 0:
            clipped_default = min(max(float(self.default), requested.low), requested.high)
            return replace(self, domain=requested, default=clipped_default)
        else:
            requested_values = requested if isinstance(requested, list) else []
            choices = tuple(value for value in requested_values if value in _POSITIVE_NUMBERS)
            allowed_description = "positive numbers"
        if not choices or (isinstance(requested, list) and any(value not in choices for value in requested)):
            raise ValueError(f"{key} takes {allowed_description}")
        if isinstance(self.default, str):
            default = self.default if self.default in choices else choices[0]
        else:
            default = min(choices, key=lambda value: abs(float(value) - float(self.default)))
        return replace(self, domain=choices, default=default, fixed_by_default=False)

    def replace_default(self, key: str, value: ParamValue) -> "Hyperparameter":
        """Return a copy with the default `value`, and with its domain extended to include it if that is allowed."""
        default = self.restrict_domain(key, [value]).default
        domain = self.domain
        if isinstance(domain, LogUniformRange):
            domain = LogUniformRange(min(domain.low, float(default)), max(domain.high, float(default)))
        elif default not in domain:
            domain = (*domain, default)
        return replace(self, domain=domain, default=default, fixed_by_default=False)


Hyperparameters = Mapping[str, Hyperparameter]


def make_categorical(*choices: ParamValue, default: ParamValue) -> Hyperparameter:
    return Hyperparameter(choices, default)
